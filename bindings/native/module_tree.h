#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <vector>

#include "base/symbol.h"

// Reads how modules contain each other. All of it needs the interpreter lock, and none of it runs
// Python code.
namespace simple_trace::python {

// The module inside any wrappers, such as DDP's or torch.compile's.
PyObject* unwrapped(PyObject* module);
// That module's class, with which a path begins.
Symbol class_of(PyObject* module);

// The path that an ancestor which is still alive has given it, or else its class.
Symbol standalone_path(PyObject* module);

// A path such as ".h.3", if `inner` is a descendant of `outer`. Wrappers add nothing to it.
std::optional<std::string> path_below(PyObject* outer, PyObject* inner);

// Its descendants' count too.
bool has_parameters(PyObject* module);

// The modules that the calling thread's frames can name: their variables, the globals that their
// code uses, and the attributes of each `self`.
std::vector<PyObject*> visible_modules();

// Those among them and their descendants that have a class of this name among their bases.
std::vector<PyObject*> visible_instances_of(std::string_view class_name);

// Tells the capture layer the names of the parameters of a module and its descendants.
void name_parameters(PyObject* module, Symbol path);
// See PythonHooks::name_visible_parameters. It takes the lock itself.
std::optional<size_t> name_visible_parameters(bool only_innermost);

}  // namespace simple_trace::python
