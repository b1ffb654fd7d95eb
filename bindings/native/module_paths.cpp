#include "module_paths.h"

#include <deque>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "interpreter.h"
#include "torch_landmarks.h"
#include "watch.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

constexpr uint32_t kCalledInBackward = UINT32_MAX;
constexpr size_t kMaxKnown = 400'000;

// Read from the instance's own dictionary: Python code run here could be traced by Dynamo.
nb::dict children_of(PyObject* module) {
  const auto attributes = nb::steal(PyObject_GenericGetDict(module, nullptr));
  if (!attributes) throw nb::python_error();
  PyObject* children =
      PyDict_GetItemString(attributes.ptr(), landmarks.load()->children_attribute.c_str());
  return children != nullptr && PyDict_Check(children) ? nb::borrow<nb::dict>(children)
                                                       : nb::dict();
}

// The search is breadth first, so that a shared submodule gets its shortest path.
void list_descendants(PyObject* outer) {
  auto& descendants = notes_on(outer).descendants;
  descendants.clear();
  for (std::deque<PyObject*> queue{outer}; !queue.empty(); queue.pop_front()) {
    for (const auto& [key, child] : children_of(queue.front())) {
      if (child.ptr() != outer && is_instance(child.ptr(), landmarks.load()->module_type) &&
          descendants.try_emplace(child.ptr(), queue.front(), nb::borrow(key)).second) {
        queue.push_back(child.ptr());
      }
    }
  }
}

// Returns a path such as ".h.3" if `inner` was there when last listed, and still is.
std::optional<std::string> listed_path(PyObject* outer, PyObject* inner) {
  const auto& descendants = notes_on(outer).descendants;
  std::vector<nb::object> keys;
  for (PyObject* module = inner; module != outer;) {
    const auto found = descendants.find(module);
    if (found == descendants.end()) return std::nullopt;
    keys.push_back(found->second.key);
    module = found->second.module;
  }
  std::string path;
  PyObject* module = outer;
  for (const nb::object& key : keys | std::views::reverse) {
    module = PyDict_GetItem(children_of(module).ptr(), key.ptr());
    if (!is_instance(module, landmarks.load()->module_type)) return std::nullopt;
    path += "." + file_system_bytes(nb::str(key));
  }
  return module == inner ? std::optional(path) : std::nullopt;
}

Symbol find_path(std::span<PyObject* const> running, Symbol callers_path, bool in_backward) {
  PyObject* module = running.front();
  Symbol& remembered = notes_on(module).path;
  const auto class_name = [&] {
    return Symbol::from_program(Symbol::Kind::Class, Py_TYPE(module)->tp_name);
  };
  const auto remember = [&](Symbol base, const std::string& below) {
    return remembered =
               Symbol::from_program(Symbol::Kind::ModulePath, std::string(base.text()) + below);
  };
  if (running.size() == 1) {
    if (remembered.empty() || !in_backward) remembered = class_name();
    return remembered;
  }
  for (PyObject* outer : running.subspan(1)) {
    if (outer == module) continue;
    auto below = listed_path(outer, module);
    if (!below) {
      list_descendants(outer);
      below = listed_path(outer, module);
    }
    if (below) return remember(outer == running[1] ? callers_path : notes_on(outer).path, *below);
  }
  // It is called by a module that does not own it.
  return remember(callers_path, "." + std::string(class_name().text()));
}

}  // namespace

Symbol ModulePaths::path_of(std::span<PyObject* const> running, bool in_backward) {
  Symbol path;
  for (size_t i = running.size(); i-- > 0;) {
    sweeper_.make_room(
        known_, [](const auto& entry) { return !entry.second.module.alive(); }, kMaxKnown);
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
