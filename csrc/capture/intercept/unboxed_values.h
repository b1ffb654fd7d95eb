#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <array>
#include <optional>
#include <tuple>

#include "capture/describe/call_values.h"
#include "capture/describe/digester.h"
#include "session/thread_state.h"

namespace simple_trace::capture {

// Lists of integers that one thread fills again for each op.
class SpareLists final : public ThreadState::Part {
 public:
  static constexpr auto kSlot = ThreadState::kSpareLists;

  [[gnu::noinline]] c10::IValue holding(c10::SymIntArrayRef numbers) {
    c10::List<int64_t>& list = lists_[next_++ % lists_.size()];
    if (list.use_count() > 1) list = c10::List<int64_t>();  // a dump may have kept it
    list.clear();
    for (const c10::SymInt& number : numbers) {
      if (number.is_heap_allocated()) [[unlikely]]
        return numbers;
      list.push_back(number.as_int_unchecked());
    }
    return list;
  }

 private:
  std::array<c10::List<int64_t>, 2> lists_;
  size_t next_ = 0;
};

// Values as boxing would give them. It allocates nothing, and takes no
// reference to a tensor, since that can take Python's lock.
template <size_t Count>
class BorrowedValues {
 public:
  template <class... Given>
  explicit BorrowedValues(ThreadState& thread, const Given&... given) : BorrowedValues() {
    c10::IValue* place = values_.data();
    (new (place++) c10::IValue(borrow(thread, given)), ...);
  }
  ~BorrowedValues() {
    for (c10::IValue& value : values_) {
      if (value.isTensor()) value.toTensor().unsafeReleaseTensorImpl();
    }
  }
  BorrowedValues(const BorrowedValues&) = delete;
  BorrowedValues& operator=(const BorrowedValues&) = delete;

  [[nodiscard]] c10::ArrayRef<c10::IValue> view() const { return values_; }

 private:
  // Delegating to this makes the destructor release the tensors, should a later `borrow` throw.
  BorrowedValues() = default;

  static c10::IValue borrow(ThreadState& /*thread*/, const at::Tensor& tensor) {
    return c10::MaybeOwnedTraits<at::Tensor>::createBorrow(tensor);
  }
  static c10::IValue borrow(ThreadState& thread, c10::SymIntArrayRef numbers) {
    return thread.part<SpareLists>().holding(numbers);
  }
  static c10::IValue borrow(ThreadState& thread, c10::IntArrayRef numbers) {
    return borrow(thread, c10::fromIntArrayRefUnchecked(numbers));
  }
  static c10::IValue borrow(ThreadState& thread, const std::optional<at::Tensor>& maybe) {
    return maybe ? borrow(thread, *maybe) : c10::IValue();
  }
  template <class Plain>
  static c10::IValue borrow(ThreadState& /*thread*/, const Plain& plain) {
    return plain;
  }

  std::array<c10::IValue, Count> values_;
};

// The arguments or the result of an unboxed kernel, which must outlive this.
template <class... Given>
class UnboxedValues final : public CallValues {
 public:
  explicit UnboxedValues(ThreadState& thread, const Given&... given)
      : thread_(thread), given_(given...) {}
  ~UnboxedValues() {
    if (is_boxed_) std::destroy_at(&boxed_);
  }
  UnboxedValues(const UnboxedValues&) = delete;
  UnboxedValues& operator=(const UnboxedValues&) = delete;

  c10::ArrayRef<c10::IValue> boxed() override {
    if (!is_boxed_)
      std::apply([&](const auto&... each) { std::construct_at(&boxed_, thread_, each...); },
                 given_);
    is_boxed_ = true;
    return boxed_.view();
  }
  void add_to(Digester& digester) const override {
    std::apply([&](const auto&... each) { (digester.add(each), ...); }, given_);
  }
  [[nodiscard]] FactoryOptions factory_options(const Schema& /*schema*/) const override {
    FactoryOptions options;
    std::apply([&](const auto&... each) { (note_option(each, options), ...); }, given_);
    return options;
  }
  [[nodiscard]] bool outlive_call() const override { return true; }

 private:
  template <class Value>
  static void note_option(const Value& value, FactoryOptions& options) {
    if constexpr (std::is_same_v<decltype(options.dtype), decltype(std::optional{value})>)
      options.dtype = value;
    if constexpr (std::is_same_v<decltype(options.layout), decltype(std::optional{value})>)
      options.layout = value;
    if constexpr (std::is_same_v<decltype(options.device), decltype(std::optional{value})>)
      options.device = value;
  }

  ThreadState& thread_;
  std::tuple<const Given&...> given_;
  bool is_boxed_ = false;
  // std::optional would fill all of its bytes with zeros on every call.
  union {
    BorrowedValues<sizeof...(Given)> boxed_;
  };
};

}  // namespace simple_trace::capture
