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
  RunningCall* running = enter(*thread, op, keys, c10::ArrayRef(*stack).slice(base));
  if (running == nullptr) return op.redispatchBoxed(keys, stack);
  try {
    op.redispatchBoxed(keys, stack);
    after_launch(*running);
  } catch (...) {
    leave_raising(*running, std::current_exception());
    throw;
  }
  leave_on_key(*running, c10::ArrayRef(*stack).slice(base));
}

}  // namespace

ThreadState* thread_on_key() {
  ThreadState* thread = traced_thread();
  if (thread == nullptr) include_key(false);
  return thread;
}

void leave_on_key(RunningCall& running, c10::ArrayRef<c10::IValue> results) {
  ThreadState& thread = *running.thread;
  const bool is_outermost = running.parent == nullptr;
  leave(running, results);
  if (!is_outermost) return;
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
  // This op skips the fallback, and the RecordFunction observer traces it instead.
  auto& aten = leaked_singleton(
      [] { return torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__); });
  aten.impl(c10::str(kUnboxableOp, ".", kUnboxableOverload).c_str(),
            torch::CppFunction::makeFallthrough());
  register_unboxed_kernels(aten);
  return true;
}

}  // namespace simple_trace::capture
