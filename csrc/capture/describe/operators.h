#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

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
  Facts facts;
  uint16_t traits = 0;  // of Op, as far as they do not depend on the kernel
  bool takes_tensor_options = false;
  std::optional<size_t> non_blocking;  // the position of that argument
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
};

// Such an op may be given tensors whose values have not been written yet.
inline bool ignores_values(const Op& op) {
  return op.has(Fact::IgnoresValues, Fact::Allocates);
}

// One thread's cache of the operators it has called.
class Operators {
 public:
  Operator find(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                c10::ArrayRef<c10::IValue> arguments);
  // Frees outdated schemas. Call it only while no Operator from find() is in use.
  void release_outdated() { outdated_.clear(); }

 private:
  struct Known {
    Schema schema;
    std::vector<Operator> servings;
    uint64_t deletions;  // once an operator is deleted, another may take its address
  };

  ska::flat_hash_map<size_t, std::unique_ptr<Known>> by_address_;
  std::vector<std::unique_ptr<Known>> outdated_;
};

// Fills `schema`, to which the result points.
Operator outside_operator(const OutsideOp& op, c10::DispatchKeySet keys, size_t arguments,
                          Schema& schema);

void watch_operator_registry();

}  // namespace simple_trace::capture
