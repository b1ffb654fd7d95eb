#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "capture/describe/call_values.h"
#include "event/digest.h"
#include "session/hooks.h"

namespace simple_trace::capture {

// What the tracer needs from an operator's schema.
struct Schema {
  struct Argument {
    Symbol name;
    c10::TypeKind type;  // as declared, without "optional": tells a dtype from an integer
    bool written;
  };

  Symbol name;
  std::vector<Argument> arguments;
  uint64_t hash = Digest::kOfNothing;  // of `arguments`
  Facts facts;
  std::vector<size_t> written;  // the positions of those arguments
  uint16_t traits = 0;          // of Op, as far as they do not depend on the kernel
  bool takes_tensor_options = false;
  std::optional<size_t> non_blocking;  // the position of that argument

  void add(const Argument& argument);
};

struct NamedArguments {
  const Schema& schema;
  c10::ArrayRef<c10::IValue> values;

  // None if the op has no argument with any of these names.
  c10::IValue operator[](std::initializer_list<std::string_view> names) const {
    for (size_t i = 0; i < values.size(); ++i) {
      if (std::ranges::count(names, schema.arguments[i].name.text()) > 0) return values[i];
    }
    return {};
  }
};

// An operator as it is served for one set of dispatch keys.
struct Operator {
  const Schema* schema;
  const Op* op;
  c10::DispatchKeySet keys;
  c10::DispatchKey backend;
  bool has_backend_kernel;
  // These repeat what the others say, so that a call need not go there.
  bool takes_tensor_options = false;
  bool writes = false;
  bool may_be_digested = false;
  uint64_t schema_hash = 0;
};

// Such an op may be given tensors whose values have not been written yet.
inline bool ignores_values(const Op& op) {
  return op.has(Fact::IgnoresValues, Fact::Allocates);
}

// One thread's cache of the operators it has called.
class Operators {
 public:
  // The result is valid until the next call.
  [[gnu::always_inline]] const Operator& find(const c10::OperatorHandle& handle,
                                              c10::DispatchKeySet keys,
                                              const CallValues& arguments) {
    const Operator& found = find_recent(handle, keys);
    return found.takes_tensor_options
               ? find_recent(handle, keys | keys_from_options(*found.schema, arguments))
               : found;
  }
  // Frees outdated schemas. Call it only while no Operator from find() is in use.
  void release_outdated() { outdated_.clear(); }

 private:
  struct Known {
    Schema schema;
    std::vector<Operator> servings;
    uint32_t deletions;  // once an operator is deleted, another may take its address
  };

  // Do not align it to the processor's cache. glibc often cannot use the gap of an aligned block
  // for the next of that size, so a program that keeps starting threads would grow.
  struct Recent {
    size_t address = 0;
    uint32_t deletions = 0;
    // torch does not announce new or removed kernels, so all but aten's on the CPU are checked
    // again.
    bool is_settled = false;
    Operator serving{};
  };
  struct DeletionCounter;
  friend void watch_operator_registry();

  [[gnu::always_inline]] const Operator& find_recent(const c10::OperatorHandle& handle,
                                                     c10::DispatchKeySet keys) {
    const size_t address = std::hash<c10::OperatorHandle>{}(handle);
    Recent& recent = recent_[extend_hash(address, keys.raw_repr()) % recent_.size()];
    if (recent.address != address || recent.serving.keys != keys ||
        recent.deletions != deletions_.load(std::memory_order_relaxed) ||
        (!recent.is_settled && has_other_kernel(handle, recent.serving))) [[unlikely]] {
      recent = find_known(handle, keys);
    }
    return recent.serving;
  }
  Recent find_known(const c10::OperatorHandle& handle, c10::DispatchKeySet keys);
  static bool has_other_kernel(const c10::OperatorHandle& handle, const Operator& serving);
  static c10::DispatchKeySet keys_from_options(const Schema& schema, const CallValues& arguments);

  static inline std::atomic<uint32_t> deletions_{0};
  std::array<Recent, 512> recent_;
  ska::flat_hash_map<size_t, std::unique_ptr<Known>> by_address_;
  std::vector<std::unique_ptr<Known>> outdated_;
};

// Fills `schema`, to which the result points.
Operator outside_operator(const OutsideOp& op, c10::DispatchKeySet keys, size_t arguments,
                          Schema& schema);

void watch_operator_registry();

}  // namespace simple_trace::capture
