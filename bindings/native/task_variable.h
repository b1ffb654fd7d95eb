#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

// Reads the context variable of _tasks.py. See PythonHooks::context_version and
// PythonHooks::task_scopes.
namespace simple_trace::python {

void set_task_variable(nanobind::object variable);
uint64_t context_version();
std::vector<uint64_t> task_scopes();

}  // namespace simple_trace::python
