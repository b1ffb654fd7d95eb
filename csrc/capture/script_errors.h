#pragma once

#include "session/thread_state.h"

// TorchScript's interpreter turns every exception into a std::runtime_error, unless a process-wide
// flag is set. The tracer sets that only while its own exception is on its way out.
namespace simple_trace::capture {

// Call it just before throwing. It does nothing outside the interpreter.
void let_error_through_script(ThreadState& thread);
// Call it whenever the thread may have left the interpreter.
void stop_letting_errors_through(ThreadState& thread);

}  // namespace simple_trace::capture
