#include "module_tree.h"

#include <algorithm>
#include <deque>
#include <ranges>
#include <unordered_set>

#include "frames.h"
#include "interpreter.h"
#include "session/hooks.h"
#include "torch_objects.h"
#include "watch.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

constexpr int kMostWrappers = 16;  // around one module; it ends a cycle

bool is_module(PyObject* object) {
  return is_instance(object, torch_objects.load()->module_type);
}

nb::dict dict_in(PyObject* module, const std::string& attribute) {
  return as_dict(own_attribute(module, attribute.c_str()));
}

nb::dict children_of(PyObject* module) {
  return dict_in(module, torch_objects.load()->children_attribute);
}

const char* name_of_type(nb::handle type) {
  return reinterpret_cast<PyTypeObject*>(type.ptr())->tp_name;
}

// Null unless the module is a wrapper.
PyObject* wrapped_by(PyObject* module) {
  const auto& wrappers = torch_objects.load()->wrappers;
  for (const nb::handle type : nb::borrow<nb::tuple>(Py_TYPE(module)->tp_mro)) {
    const auto found = wrappers.find(std::string_view(name_of_type(type)));
    if (found == wrappers.end()) continue;
    PyObject* child = PyDict_GetItemString(children_of(module).ptr(), found->second.c_str());
    if (is_module(child)) return child;
  }
  return nullptr;
}

std::string step_to(PyObject* parent, nb::handle key, PyObject* child) {
  return wrapped_by(parent) == child ? "" : "." + file_system_bytes(nb::str(key));
}

// The search is breadth first, so that a shared submodule gets its shortest path.
void list_descendants(PyObject* outer) {
  auto& descendants = notes_on(outer).descendants;
  descendants.clear();
  for (std::deque<PyObject*> queue{outer}; !queue.empty(); queue.pop_front()) {
    for (const auto& [key, child] : children_of(queue.front())) {
      if (child.ptr() != outer && is_module(child.ptr()) &&
          descendants.try_emplace(child.ptr(), queue.front(), nb::borrow(key)).second) {
        queue.push_back(child.ptr());
      }
    }
  }
}

// Returns the path only if `inner` was there when last listed, and still is.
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
    PyObject* child = PyDict_GetItem(children_of(module).ptr(), key.ptr());
    if (!is_module(child)) return std::nullopt;
    path += step_to(std::exchange(module, child), key, child);
  }
  return module == inner ? std::optional(path) : std::nullopt;
}

bool is_constructing_module() {
  bool is_constructing = false;
  for_each_frame([&](const Frame& frame) {
    is_constructing = is_module(frame.first_argument()) &&
                      PyUnicode_CompareWithASCIIString(frame.code()->co_name, "__init__") == 0;
    return !is_constructing;
  });
  return is_constructing;
}

// What is in `named` is passed over, so a tied weight keeps its first name.
void name_parameters(PyObject* root, Symbol path, std::unordered_set<PyObject*>& named) {
  std::deque<std::pair<PyObject*, std::string>> queue{{root, std::string(path.text())}};
  while (!queue.empty()) {
    const auto [module, name] = std::move(queue.back());
    queue.pop_back();
    if (!named.insert(module).second) continue;
    for (const auto& [key, value] : dict_in(module, torch_objects.load()->parameters_attribute)) {
      void* tensor = tensor_impl_of(value.ptr());
      if (tensor == nullptr || !named.insert(value.ptr()).second) continue;
      const std::string full = name + "." + file_system_bytes(nb::str(key));
      dispatch_hooks.load()->name_parameter(tensor,
                                            Symbol::from_program(Symbol::Kind::Parameter, full));
    }
    for (const auto& [key, value] : dict_in(module, torch_objects.load()->buffers_attribute)) {
      if (void* tensor = tensor_impl_of(value.ptr())) dispatch_hooks.load()->note_buffer(tensor);
    }
    // Depth first and in order, as named_parameters() goes.
    const auto before = std::ssize(queue);
    for (const auto& [key, child] : children_of(module)) {
      if (is_module(child.ptr()))
        queue.emplace_back(child.ptr(), name + step_to(module, key, child.ptr()));
    }
    std::reverse(queue.begin() + before, queue.end());
  }
}

}  // namespace

PyObject* unwrapped(PyObject* module) {
  for (int depth = 0; depth < kMostWrappers; ++depth) {
    PyObject* inner = wrapped_by(module);
    if (inner == nullptr) break;
    module = inner;
  }
  return module;
}

Symbol class_of(PyObject* module) {
  const PyTypeObject* type = Py_TYPE(unwrapped(module));
  const auto bases = nb::borrow<nb::tuple>(type->tp_bases);
  const bool is_sharded =
      bases.size() == 2 && name_of_type(bases[0]) == torch_objects.load()->sharded_mixin;
  return Symbol::from_program(Symbol::Kind::Class,
                              is_sharded ? name_of_type(bases[1]) : type->tp_name);
}

std::optional<std::string> path_below(PyObject* outer, PyObject* inner) {
  if (auto path = listed_path(outer, inner)) return path;
  list_descendants(outer);
  return listed_path(outer, inner);
}

bool has_parameters(PyObject* module) {
  const auto has_own = [](PyObject* one) {
    for (const auto& [key, value] : dict_in(one, torch_objects.load()->parameters_attribute)) {
      if (!value.is_none()) return true;
    }
    return false;
  };
  list_descendants(module);
  return has_own(module) ||
         std::ranges::any_of(notes_on(module).descendants | std::views::keys, has_own);
}

std::vector<PyObject*> visible_modules() {
  std::vector<PyObject*> modules;
  std::unordered_set<PyObject*> seen;
  const auto add = [&](PyObject* object) {
    if (is_module(object) && seen.insert(object).second) modules.push_back(object);
  };
  for_each_frame([&](const Frame& frame) {
    frame.for_each_local(add);
    for (const nb::handle name : nb::borrow<nb::tuple>(frame.code()->co_names))
      add(PyDict_GetItem(frame.globals(), name.ptr()));
    PyObject* self = frame.first_argument();
    if (self != nullptr && !is_module(self) && !PyType_Check(self) &&
        PyType_HasFeature(Py_TYPE(self), Py_TPFLAGS_HEAPTYPE) && tensor_impl_of(self) == nullptr) {
      for (const auto& [name, value] : own_attributes(self)) add(value.ptr());
    }
    return true;
  });
  return modules;
}

std::vector<PyObject*> visible_instances_of(std::string_view class_name) {
  std::vector<PyObject*> instances;
  std::unordered_set<PyObject*> seen;
  for (std::vector<PyObject*> queue = visible_modules(); !queue.empty();) {
    PyObject* module = queue.back();
    queue.pop_back();
    if (!seen.insert(module).second) continue;
    for (const nb::handle type : nb::borrow<nb::tuple>(Py_TYPE(module)->tp_mro)) {
      if (name_of_type(type) == class_name) instances.push_back(module);
    }
    for (const auto& [key, child] : children_of(module)) {
      if (is_module(child.ptr())) queue.push_back(child.ptr());
    }
  }
  return instances;
}

void name_parameters(PyObject* module, Symbol path) {
  std::unordered_set<PyObject*> named;
  name_parameters(module, path, named);
}

std::optional<size_t> name_visible_parameters(bool only_innermost) {
  if (torch_objects == nullptr || PyGILState_GetThisThreadState() == nullptr) return 0;
  std::optional<size_t> count;
  with_interpreter([&] {
    if (is_constructing_module()) return;
    std::vector<PyObject*> modules = visible_modules();
    std::unordered_set<PyObject*> named;
    if (only_innermost) {
      const Symbol path = modules.empty() ? Symbol() : notes_on(unwrapped(modules.front())).path;
      if (!path.empty()) name_parameters(modules.front(), path, named);
    } else {
      for (PyObject* module : modules) list_descendants(module);
      // An ancestor has more descendants than any module inside it, so it names them all.
      std::ranges::stable_sort(modules, std::greater(), [](PyObject* module) {
        return notes_on(module).descendants.size();
      });
      for (PyObject* module : modules) name_parameters(module, standalone_path(module), named);
    }
    count = named.size();
  });
  return count;
}

Symbol standalone_path(PyObject* module) {
  const ModuleNotes& notes = notes_on(unwrapped(module));
  return notes.owner.alive() ? notes.path : class_of(module);
}

}  // namespace simple_trace::python
