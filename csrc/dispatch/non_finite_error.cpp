#include "dispatch/non_finite_error.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "dispatch/own_ops.h"

namespace simple_trace::dispatch {

// torch turns any C++ exception into a RuntimeError, but carries one from a Python kernel through
// unchanged, even out of autograd's threads. So the Python package defines an op that raises.
void raise_non_finite(const std::string& report) {
  if (const auto op =
          c10::Dispatcher::singleton().findSchema({"simple_trace::raise_non_finite", ""})) {
    const OwnOps own_ops;
    torch::jit::Stack stack{std::vector<int64_t>(report.begin(), report.end())};
    op->callBoxed(stack);
  }
  throw NonFiniteError(report);
}

}  // namespace simple_trace::dispatch
