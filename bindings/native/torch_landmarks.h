#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <string>
#include <vector>

namespace simple_trace::python {

// What to look for on the Python stack. _torch_internals supplies it once, and it is never
// freed.
struct TorchLandmarks {
  nanobind::object tensor_type;
  nanobind::object tensor_address;  // the name of the attribute that gives its TensorImpl
  nanobind::object module_type;
  nanobind::object optimizer_type;
  nanobind::object module_call_code;
  nanobind::object run_backward_code;
  std::string children_attribute;
  std::string wrapper_class;  // of what torch.compile puts around a model, which paths leave out
  std::string checkpoint_file;
  std::string printing_file;
  std::string standard_library;
  // A file with one of these in its name is not the user's, nor a library's that the user calls.
  std::vector<std::string> hidden_files;
};
inline std::atomic<const TorchLandmarks*> landmarks{nullptr};

inline bool is_instance(PyObject* object, const nanobind::object& type) {
  return object != nullptr &&
         PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

}  // namespace simple_trace::python
