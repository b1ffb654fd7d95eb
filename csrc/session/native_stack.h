#pragma once

#include "event/where.h"
#include "session/thread_state.h"

namespace simple_trace {

// What the calling thread's native frames say, up to autograd's engine or the Python interpreter.
struct NativeStack {
  const Site* site = &kUnknownSite;  // the innermost place in the program's own code
  uintptr_t in_step = 0;  // the address in an optimizer's step(), if that is among the callers
};

// Unwinding is slow, so it stops at that place unless `seeks_optimizer` is set.
NativeStack read_native_stack(ThreadState& thread, bool seeks_optimizer);

}  // namespace simple_trace
