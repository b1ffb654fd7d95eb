#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "base/symbol.h"

namespace simple_trace::python {

// A function of torch's whose ops get a label.
struct LabelledFunction {
  std::string file;
  std::string name;
  Symbol label;
};

// What to look for on the Python stack. _torch_internals supplies it once, and it is never freed.
struct TorchObjects {
  nanobind::object tensor_type;
  size_t tensor_offset;  // within a tensor's object, of the pointer to its TensorImpl
  nanobind::object parameter_type;
  nanobind::object module_type;
  nanobind::object optimizer_type;
  nanobind::object module_call_code;
  nanobind::object run_backward_code;
  nanobind::object grad_code;
  nanobind::object optimizer_step_code;
  nanobind::object current_node;  // a built-in function
  std::string saved_tensor_prefix;
  std::string children_attribute;
  std::string parameters_attribute;
  std::string buffers_attribute;
  std::string sharded_mixin;  // FSDP gives a module a new class, derived from this and its own
  std::string replicating_class;
  std::string replicated_attribute;  // its list of the parameters that it keeps equal
  std::string hooks_attribute;
  std::string distributed_class;
  std::string spec_attribute;  // which has its placements
  std::string graph_class;     // of the modules that torch.compile makes to run a graph
  std::string checks_folder;   // of the package's functions that run a model that they are given
  std::string checkpoint_file;
  std::string standard_library;
  // A file with one of these in its name is not the user's, nor a library's that the user calls.
  std::vector<std::string> hidden_files;
  std::vector<LabelledFunction> labels;
  // The classes of wrappers such as DDP, which paths leave out, and the child that each wraps.
  std::map<std::string, std::string, std::less<>> wrappers;
  // The classes of distributed tensors, and the attribute that has this rank's values.
  std::map<std::string, std::string, std::less<>> local_attributes;
};
inline std::atomic<const TorchObjects*> torch_objects{nullptr};

inline bool is_instance(PyObject* object, const nanobind::object& type) {
  return object != nullptr &&
         PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

// Null if the object is no tensor. Asking it for `_cdata` would run its __torch_function__.
inline void* tensor_impl_of(PyObject* object) {
  const TorchObjects& torch = *torch_objects;
  void* impl = nullptr;
  if (is_instance(object, torch.tensor_type))
    std::memcpy(static_cast<void*>(&impl), reinterpret_cast<char*>(object) + torch.tensor_offset,
                sizeof(impl));
  return impl;
}

}  // namespace simple_trace::python
