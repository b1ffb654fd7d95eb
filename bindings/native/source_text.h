#pragma once

#include <Python.h>

#include <string>

#include "base/symbol.h"

namespace simple_trace::python {

// The fingerprint of a line as it was when `code` was read from this file. It needs the interpreter
// lock. See event/source_lines.h.
Symbol fingerprint_of_line(PyCodeObject* code, const std::string& file, int line);

}  // namespace simple_trace::python
