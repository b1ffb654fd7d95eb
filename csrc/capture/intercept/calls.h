#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <exception>

#include "capture/describe/call_values.h"
#include "capture/describe/running_call.h"
#include "session/hooks.h"

// The kernels on the key and the RecordFunction observer all report ops through these functions. If
// entering or leaving fails, tracing stops, and nothing is thrown.
namespace simple_trace::capture {

// The calling thread's state if its ops are traced, and otherwise null.
ThreadState* traced_thread();

// Returns null if the op is not traced. Otherwise one of the leave functions must follow. The call
// that it returns is that of the outermost layer, and stands for those of the others.
RunningCall* enter(ThreadState& thread, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   CallValues& arguments);
RunningCall* enter(ThreadState& thread, const OutsideOp& op, c10::ArrayRef<c10::IValue> arguments);
// Call it when the op has returned. With `sync` it waits for the device, and throws the device's
// error.
void after_launch(RunningCall& outermost);
void leave(RunningCall& outermost, CallValues& results);
// Does both of those, for a caller that cannot throw.
void leave_after_waiting(RunningCall& running, c10::ArrayRef<c10::IValue> results);
// `exception` is null if the caller cannot see it.
void leave_raising(RunningCall& outermost, const std::exception_ptr& exception);

// If this is false for a call, neither of the two below has anything to give after it.
inline bool may_have_error(const RunningCall& outermost) {
  const Needs* needs = outermost.sink != nullptr ? &outermost.sink->session().needs : nullptr;
  return needs == nullptr || outermost.inner != nullptr || needs->may_raise || needs->may_stop;
}
// A finding that a consumer wants raised. There is one only between top-level ops, so that no
// kernel is left half done.
std::optional<FindingError> take_error(ThreadState& thread);
// Likewise, whether the debugger has raised an exception, as it does when the user quits.
bool take_exception_of_debugger(ThreadState& thread);

}  // namespace simple_trace::capture
