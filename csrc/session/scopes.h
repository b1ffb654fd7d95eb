#pragma once

#include "base/symbol.h"
#include "session/thread_state.h"

namespace simple_trace {

// The names of the thread's living Scope objects, joined with dots.
Symbol current_scope(ThreadState& thread);

}  // namespace simple_trace
