#pragma once

#include "session/hooks.h"

// The parts of Host that look at Python's frames. They put no hook on any model.
namespace simple_trace::python {

PythonStack read_stack(bool in_backward);
void mark_module_call();
Watched stepping_optimizer();

}  // namespace simple_trace::python
