#pragma once

#include <Python.h>

#include "session/hooks.h"

// The parts of Host that look at Python's frames. They put no hook on any model.
namespace simple_trace::python {

PythonStack read_stack(bool in_backward);
void mark_module_call();
// The same as read_stack() for the frames that an exception has left. It needs the interpreter
// lock.
PythonStack read_traceback(PyObject* traceback);

}  // namespace simple_trace::python
