#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/flat_hash_map.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "session/hooks.h"

namespace simple_trace::dispatch {

struct Kernel {
  c10::DispatchKey key;      // what the trace shows after the arrow
  c10::DispatchKey backend;  // where the op ends up, past any transform
  bool delegates;            // it computes only by calling other ops
};

// Autograd and other layers that hand the same call on are passed over. A transform such as
// autocast or vmap calls the op anew, which shows as a nested line, so it is named.
Kernel kernel_serving(const c10::OperatorHandle& op, c10::DispatchKeySet keys);

bool has_own_kernel(const c10::OperatorHandle& op, c10::DispatchKey key);

// What the tracer knows about particular operators, beyond what their schemas say.

uint16_t traits_of(const c10::OperatorHandle& op);
bool writes_to(const c10::OperatorHandle& op, const c10::Argument& argument);
// See the members of Schema with these names.
bool ignores_values(const c10::OperatorHandle& op);
bool makes_zeros(const c10::OperatorHandle& op);
bool passes_results_on(const c10::OperatorHandle& op);

// What the tracer needs from an operator's schema.
struct Schema {
  struct Argument {
    Symbol name;
    c10::TypeKind type;  // as declared, without "optional": tells a dtype from an integer
    bool written;
  };

  Symbol name;
  std::vector<Argument> arguments;
  uint16_t traits = 0;  // of Op
  bool is_aten = false;
  bool takes_tensor_options = false;
  std::optional<size_t> non_blocking;  // the position of that argument
  // It looks only at its inputs' sizes and types, so their values need not be there yet.
  bool ignores_values = false;
  bool makes_zeros = false;  // and nothing else
  // Whatever it returns or writes was last written by an op that it called.
  bool passes_results_on = false;
};

// An operator as it is served for one set of dispatch keys.
struct Operator {
  const Schema* schema;
  const Op* op;
  c10::DispatchKeySet keys;
  c10::DispatchKey backend;
  bool has_backend_kernel;
};

// One thread's memory of the operators it has called.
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

}  // namespace simple_trace::dispatch
