#pragma once

#include <functional>

#include "session/hooks.h"

namespace simple_trace::python {

// See the member of PythonHooks with this name.
void with_module_inputs(const std::function<void(const PythonValue&)>& use);

}  // namespace simple_trace::python
