#pragma once

#include <Python.h>
#include <nanobind/nanobind.h>

#include <unordered_map>

#include "base/symbol.h"
#include "session/hooks.h"

namespace simple_trace::python {

// What is kept about a watched module until it dies.
struct ModuleNotes {
  struct Parent {
    PyObject* module;  // only an address, since it may have died
    nanobind::object key;
  };

  Symbol path;
  PyWeakRef owner;  // the ancestor from which it has that path, if it has one
  std::unordered_map<PyObject*, Parent> descendants;  // as they were when last listed
};

// These need the interpreter lock, and an object that allows weak references.
PyWeakRef watch(PyObject* object);
ModuleNotes& notes_on(PyObject* module);

// How many watched objects have died. It needs no lock.
uint64_t deaths_so_far();

}  // namespace simple_trace::python
