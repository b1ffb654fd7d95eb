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
  // How the outermost of the running modules came to be called.
  struct Entry {
    const PyCodeObject* caller = nullptr;
    bool keeps_last_path = false;  // the frames that gave it one are gone, as in a backward pass
    bool is_given = false;         // to one of the package's checks, as the whole model

    [[nodiscard]] uintptr_t key() const {
      return keeps_last_path ? 1 : is_given ? 2 : reinterpret_cast<uintptr_t>(caller);
    }
  };

  // The path of the first of `running`, which lists the modules being called, innermost first.
  Symbol path_of(std::span<PyObject* const> running, const Entry& entry);

 private:
  struct Known {
    PyWeakRef module;
    Symbol path;
  };
  // A module, and the path of the one that called it or else its Entry. The low bits say which.
  using Key = std::pair<PyObject*, uintptr_t>;
  struct KeyHash {
    size_t operator()(const Key& key) const {
      return reinterpret_cast<uintptr_t>(key.first) + key.second;
    }
  };

  std::unordered_map<Key, Known, KeyHash> known_;
  Sweeper sweeper_;
};

}  // namespace simple_trace::python
