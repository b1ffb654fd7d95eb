#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <exception>

#include "dispatch/describe/running_call.h"
#include "session/hooks.h"

// The fallback and the net both report an op through these. A failure in enter() or either leave
// stops tracing; it is not thrown.
namespace simple_trace::dispatch {

bool traces_this_thread();

// Returns null if the op is not traced. Otherwise one of the two leave functions must follow.
RunningCall* enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   c10::ArrayRef<c10::IValue> arguments);
RunningCall* enter(const OutsideOp& op, c10::ArrayRef<c10::IValue> arguments);
// Call it when the op has returned. With `sync` it throws the device's error, which is this op's.
void after_launch(const RunningCall& running);
void leave(RunningCall& running, c10::ArrayRef<c10::IValue> results);
// Both of those, for a caller that cannot throw.
void leave_after_waiting(RunningCall& running, c10::ArrayRef<c10::IValue> results);
// For nan=raise. It throws only between top-level ops, so that no kernel is left half done.
void raise_if_harm_found();
// `exception` is null where it cannot be seen.
void leave_raising(RunningCall& running, const std::exception_ptr& exception);

}  // namespace simple_trace::dispatch
