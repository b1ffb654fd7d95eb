#pragma once

#include <nanobind/nanobind.h>

namespace simple_trace::python {

void bind_outside_ops(nanobind::module_& module);

}  // namespace simple_trace::python
