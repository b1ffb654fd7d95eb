#pragma once

#include <torch/library.h>

#include "capture/intercept/calls.h"

// What the fallback and the unboxed kernels share. The key stays set on the thread while they
// redispatch, so nested ops come to them too.
namespace simple_trace::capture {

// Like traced_thread(), but it takes the key off a thread that is not traced.
ThreadState* thread_on_key();
// Leaves the call, and then throws whatever a consumer or the debugger wants raised.
void leave_on_key(RunningCall& running, CallValues& results);

// Gives ops with the commonest signatures kernels that take their arguments as they are, without
// the fallback's boxing.
void register_unboxed_kernels(torch::Library& aten);

}  // namespace simple_trace::capture
