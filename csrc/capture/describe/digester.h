#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <bit>
#include <optional>

#include "capture/describe/parameters.h"
#include "event/digest.h"

namespace simple_trace::capture {

// Makes the digest of a call's arguments or its results, from their C++ types or from IValues. The
// hash must cover all that a Describer would write, so anything unusual is left to that.
class Digester {
 public:
  // With `seeks_names`, Python is asked about parameters that have no name yet.
  Digester(Digest& out, uint64_t seed, ParameterNames& names, bool seeks_names)
      : out_(out), hash_(seed), names_(names), seeks_names_(seeks_names) {
    out.operands.clear();
  }

  void add(const at::Tensor& tensor);
  void add(const c10::IValue& value);
  void add(const c10::Scalar& number);
  void add(c10::SymIntArrayRef numbers);
  void add(c10::IntArrayRef numbers) { add(c10::fromIntArrayRefUnchecked(numbers)); }
  void add(const c10::SymInt& number) {
    is_possible_ &= !number.is_heap_allocated();
    add(number.as_int_unchecked());
  }
  void add(int64_t number) { add_tagged(Tag::Int, number); }
  void add(bool truth) { add_tagged(Tag::Bool, truth ? 1 : 0); }
  void add(double number) {
    add_tagged(Tag::Float);
    out_.operands.emplace_back().number = std::bit_cast<uint64_t>(number);
  }
  void add(c10::Device device) { add_tagged(Tag::Device, note_device(device)); }
  template <class Enum>
    requires std::is_enum_v<Enum>
  void add(Enum choice) {
    add(static_cast<int64_t>(choice));
  }
  template <class Item>
  void add(const std::optional<Item>& maybe) {
    maybe ? add(*maybe) : add_tagged(Tag::None);
  }
  void add(at::OptionalIntArrayRef maybe) { maybe ? add(*maybe) : add_tagged(Tag::None); }
  // For a result that is also an argument which the op writes to.
  void add_written(const at::Tensor& tensor) {
    // Nearly every op that writes to a tensor returns just that one.
    is_possible_ &= tensor.unsafeGetTensorImpl() == first_tensor_;
    add_tagged(Tag::Written);
  }

  // Returns false if there is no digest.
  [[nodiscard]] bool finish() {
    out_.hash = hash_;
    return is_possible_;
  }
  // The last one among the values.
  [[nodiscard]] std::optional<c10::Device> accelerator() const { return accelerator_; }

 private:
  enum class Tag : uint8_t { None, Bool, Int, Float, Device, String, Tensor, List, Written };

  void add_tagged(Tag tag, uint64_t word = 0) {
    hash_ = extend_hash(hash_, word, static_cast<uint64_t>(tag));
  }
  uint64_t note_device(c10::Device device) {
    if (!device.is_cpu() && !device.is_meta()) accelerator_ = device;
    return static_cast<uint64_t>(device.type()) << 16 | static_cast<uint16_t>(device.index());
  }
  void add_number_or_none(const at::Tensor& tensor);
  void add_list(c10::ArrayRef<c10::IValue> items);

  Digest& out_;
  uint64_t hash_;
  ParameterNames& names_;
  bool seeks_names_;
  bool is_possible_ = true;
  const c10::TensorImpl* first_tensor_ = nullptr;
  std::optional<c10::Device> accelerator_;
};

}  // namespace simple_trace::capture
