#include "module_paths.h"

#include <deque>
#include <optional>
#include <string>
#include <unordered_set>

#include "interpreter.h"
#include "torch_landmarks.h"
#include "watch.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

constexpr uint32_t kCalledInBackward = UINT32_MAX;

// Read from the instance's own dictionary: Python code run here could be traced by Dynamo.
nb::dict children_of(PyObject* module) {
  const auto attributes = nb::steal(PyObject_GenericGetDict(module, nullptr));
  if (!attributes) throw nb::python_error();
  PyObject* children =
      PyDict_GetItemString(attributes.ptr(), landmarks.load()->children_attribute.c_str());
  return children != nullptr && PyDict_Check(children) ? nb::borrow<nb::dict>(children)
                                                       : nb::dict();
}

// ".h.3", by the shortest way.
std::optional<std::string> path_between(PyObject* outer, PyObject* inner) {
  std::deque<std::pair<PyObject*, std::string>> queue{{outer, ""}};
  std::unordered_set<PyObject*> seen{outer};
  for (; !queue.empty(); queue.pop_front()) {
    for (const auto& [name, child] : children_of(queue.front().first)) {
      if (!is_instance(child.ptr(), landmarks.load()->module_type) ||
          !seen.insert(child.ptr()).second)
        continue;
      std::string path = queue.front().second + "." + file_system_bytes(nb::str(name));
      if (child.ptr() == inner) return path;
      queue.emplace_back(child.ptr(), std::move(path));
    }
  }
  return std::nullopt;
}

Symbol find_path(std::span<PyObject* const> running, Symbol callers_path, bool in_backward) {
  PyObject* module = running.front();
  Symbol& remembered = name_of_watched(module);
  const std::string class_name = Py_TYPE(module)->tp_name;
  if (running.size() == 1) {
    if (remembered.empty() || !in_backward) remembered = Symbol(class_name);
    return remembered;
  }
  for (PyObject* outer : running.subspan(1)) {
    if (const auto below = path_between(outer, module)) {
      const Symbol base = outer == running[1] ? callers_path : name_of_watched(outer);
      return remembered = Symbol(std::string(base.text()) + *below);
    }
  }
  // It is called by a module that does not own it.
  return remembered = Symbol(std::string(callers_path.text()) + "." + class_name);
}

}  // namespace

Symbol ModulePaths::path_of(std::span<PyObject* const> running, bool in_backward) {
  Symbol path;
  for (size_t i = running.size(); i-- > 0;) {
    Known& known =
        known_[{running[i], path.empty() && in_backward ? kCalledInBackward : path.id()}];
    if (!known.module.alive()) {
      with_interpreter(
          [&] { known = {watch(running[i]), find_path(running.subspan(i), path, in_backward)}; });
    }
    path = known.path;
  }
  return path;
}

}  // namespace simple_trace::python
