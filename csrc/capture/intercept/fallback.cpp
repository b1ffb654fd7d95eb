#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "base/leaked_singleton.h"
#include "capture/intercept/calls.h"
#include "capture/intercept/key.h"
#include "capture/intercept/on_key.h"
#include "capture/intercept/python_bridge.h"
#include "capture/script_errors.h"

namespace simple_trace::capture {
namespace {

void trace_op(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & kBelowKey;
  ThreadState* thread = thread_on_key();
  if (thread == nullptr) return op.redispatchBoxed(keys, stack);
  const size_t base = stack->size() - op.schema().arguments().size();
  BoxedValues arguments{c10::ArrayRef(*stack).slice(base)};
  RunningCall* running = enter(*thread, op, keys, arguments);
  if (running == nullptr) return op.redispatchBoxed(keys, stack);
  try {
    op.redispatchBoxed(keys, stack);
    after_launch(*running);
  } catch (...) {
    leave_raising(*running, std::current_exception());
    throw;
  }
  BoxedValues results{c10::ArrayRef(*stack).slice(base)};
  leave_on_key(*running, results);
}

}  // namespace

[[gnu::flatten]] ThreadState* thread_on_key() {
  ThreadState* thread = traced_thread();
  if (thread == nullptr) include_key(false);
  return thread;
}

void leave_on_key(RunningCall& running, CallValues& results) {
  ThreadState& thread = *running.thread;
  const bool may_throw = running.parent == nullptr && may_have_error(running);
  leave(running, results);
  if (!may_throw) return;
  if (take_exception_of_debugger(thread)) raise_exception_of_debugger();
  if (const auto error = take_error(thread)) {
    let_error_through_script(thread);
    raise_in_program(*error);
  }
}

bool register_fallback() {
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kKey)) return false;
  auto& all_ops = leaked_singleton(
      [] { return torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__); });
  all_ops.fallback(torch::CppFunction::makeFromBoxedFunction<&trace_op>());
  auto& aten = leaked_singleton(
      [] { return torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__); });
  register_unboxed_kernels(aten);
  return true;
}

}  // namespace simple_trace::capture
