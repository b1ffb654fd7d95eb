#include "dispatch/python_ops.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "dispatch/own_ops.h"
#include "sinks/call_json.h"

namespace simple_trace::dispatch {
namespace {

void call_if_defined(const char* name, torch::jit::Stack stack) {
  if (const auto op = c10::Dispatcher::singleton().findSchema({name, ""})) {
    const OwnOps own_ops;
    op->callBoxed(stack);
  }
}

}  // namespace

// torch turns any C++ exception into a RuntimeError, but carries one from a Python kernel through
// unchanged, even out of autograd's threads.
void raise_non_finite(const std::string& report) {
  call_if_defined("simple_trace::raise_non_finite",
                  {std::vector<int64_t>(report.begin(), report.end())});
  throw NonFiniteError(report);
}

void show_to_check(const Call& call, const std::vector<DescribedTensor>& results) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(results.size());
  for (const DescribedTensor& result : results) tensors.push_back(*result.tensor);
  call_if_defined("simple_trace::observe", {call_json_text(call, !call.raised), tensors});
}

}  // namespace simple_trace::dispatch
