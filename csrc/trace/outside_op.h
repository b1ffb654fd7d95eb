#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "trace/event.h"

namespace simple_trace {

// Work that bypasses the dispatcher, which the Python package reports as a call: a compiled graph,
// a fused kernel, a probe's output.
struct OutsideOp {
  struct Argument {
    Symbol name;
    bool written = false;
  };

  const Op* op = nullptr;
  std::vector<Argument> arguments;  // any further ones have no name, and are only read
  Values facts;                     // shown after the arguments
  const Site* site = nullptr;       // its own source lines, if it has any
};

// A tensor is given as the address of its TensorImpl.
using OutsideValue = std::variant<std::monostate, int64_t, double, void*>;

}  // namespace simple_trace
