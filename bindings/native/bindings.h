#pragma once

#include <nanobind/nanobind.h>

// The parts of the module `_native` that have files of their own.
namespace simple_trace::python {

void bind_findings(nanobind::module_& module);
void bind_outside_ops(nanobind::module_& module);
void bind_recordings(nanobind::module_& module);
void bind_switches(nanobind::module_& module);
void bind_wrappers(nanobind::module_& module);
// Lets the core reach sys.stdout, sys.stderr, class names and the Python stack.
void install_python_hooks(nanobind::module_& module);

}  // namespace simple_trace::python
