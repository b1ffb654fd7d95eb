#include "capture/intercept/python_bridge.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <csignal>
#include <stdexcept>

#include "capture/collectors/stats/own_ops.h"
#include "capture/describe/describer.h"
#include "capture/intercept/calls.h"

namespace simple_trace::capture {
namespace {

c10::SmallVector<c10::IValue, 16> boxed(std::span<const OutsideValue> values) {
  c10::SmallVector<c10::IValue, 16> stack;
  for (const OutsideValue& value : values) stack.push_back(std::visit(ToIValue{}, value));
  return stack;
}

void call_if_defined(const char* name, torch::jit::Stack stack) {
  if (const auto op = c10::Dispatcher::singleton().findSchema({name, ""})) {
    const OwnOps own_ops;
    op->callBoxed(stack);
  }
}

}  // namespace

void* enter_outside(const OutsideOp& op, std::span<const OutsideValue> arguments) {
  ThreadState* thread = traced_thread();
  return thread != nullptr ? enter(*thread, op, boxed(arguments)) : nullptr;
}

void leave_outside(void* running, std::span<const OutsideValue> results) {
  leave_after_waiting(*static_cast<RunningCall*>(running), boxed(results));
}

void leave_outside_raising(void* running, std::string_view message) {
  leave_raising(*static_cast<RunningCall*>(running),
                std::make_exception_ptr(std::runtime_error(std::string(message))));
}

// torch turns any C++ exception into a RuntimeError, but carries one from a Python kernel through
// unchanged, even out of autograd's threads.
void raise_in_program(const FindingError& error) {
  call_if_defined("simple_trace::raise_finding",
                  {std::vector<int64_t>(error.report.begin(), error.report.end()), error.json});
  if (error.is_non_finite) throw NonFiniteError(error.report);
  throw CheckError(error.report);
}

bool open_debugger() {
  const auto op = c10::Dispatcher::singleton().findSchema({"simple_trace::open_debugger", ""});
  if (!op) {
    (void)std::raise(SIGTRAP);
    return false;
  }
  // What the user types there is not traced, and runs as it would outside any op.
  const Muted untraced;
  const c10::impl::ForceDispatchKeyGuard usual(c10::default_included_set,
                                               c10::default_excluded_set);
  torch::jit::Stack stack;
  op->callBoxed(stack);
  return stack.back().toBool();
}

void raise_exception_of_debugger() {
  call_if_defined("simple_trace::raise_from_debugger", {});
}

void observe(const std::string& call, std::span<void* const> results) {
  c10::List<at::Tensor> tensors;
  for (void* impl : results) tensors.push_back(tensor_at(impl));
  call_if_defined("simple_trace::observe", {call, tensors});
}

}  // namespace simple_trace::capture
