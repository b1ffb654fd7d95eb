#pragma once

#include <Python.h>

#include <span>
#include <unordered_map>

#include "base/sweep.h"
#include "base/symbol.h"
#include "session/hooks.h"

namespace simple_trace::python {

// One thread's cache of module paths. It takes the interpreter lock only for a new path.
class ModulePaths {
 public:
  // The path of the first of `running`, which lists the modules being called, innermost first.
  Symbol path_of(std::span<PyObject* const> running, bool in_backward);

 private:
  struct Known {
    Watched module;
    Symbol path;
  };
  using Key = std::pair<PyObject*, uint32_t>;  // a module, and the path of the one that called it
  struct KeyHash {
    size_t operator()(const Key& key) const {
      return reinterpret_cast<uintptr_t>(key.first) + key.second;
    }
  };

  std::unordered_map<Key, Known, KeyHash> known_;
  Sweeper sweeper_;
};

}  // namespace simple_trace::python
