#pragma once

#include <Python.h>

#include "trace/host.h"
#include "trace/symbol.h"

namespace simple_trace::python {

// These need the interpreter lock, and an object that allows weak references.
Watched watch(PyObject* object);
// A name that is kept for a watched object until it dies.
Symbol& name_of_watched(PyObject* object);

}  // namespace simple_trace::python
