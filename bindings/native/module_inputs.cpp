#include "module_inputs.h"

#include <algorithm>
#include <array>

#include "frames.h"
#include "interpreter.h"
#include "torch_objects.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

constexpr int kMaxInputDepth = 8;
constexpr size_t kMostInputValues = 10'000;
constexpr Py_ssize_t kMaxInputTextLength = 10'000;

// It runs no Python code, and so follows only the containers whose contents it can read directly.
class InputReader {
 public:
  PythonValue read(PyObject* object, int depth) {
    using Kind = PythonValue::Kind;
    int64_t integer = 0;
    ++values_;
    if (void* tensor = tensor_impl_of(object)) return {.leaf = tensor};
    if (object == Py_None) return {};
    if (PyBool_Check(object)) return {.leaf = object == Py_True};
    if (PyFloat_Check(object)) return {.leaf = PyFloat_AS_DOUBLE(object)};
    if (nb::try_cast(nb::handle(object), integer, /*convert=*/false)) return {.leaf = integer};
    Py_ssize_t length = 0;
    const char* text = PyUnicode_Check(object) ? PyUnicode_AsUTF8AndSize(object, &length) : nullptr;
    if (text != nullptr && length <= kMaxInputTextLength)
      return {.leaf = std::string(text, length)};
    PyErr_Clear();
    if (const nb::handle entries = entries_of(object); entries && has_room(entries, depth))
      return read_dict(entries, depth);
    if ((PyList_Check(object) || PyTuple_Check(object)) && has_room(object, depth)) {
      PythonValue sequence{.kind = PyList_Check(object) ? Kind::List : Kind::Tuple};
      for (PyObject* item : std::span(PySequence_Fast_ITEMS(object), Py_SIZE(object)))
        sequence.items.push_back(read(item, depth + 1));
      return sequence;
    }
    return {.kind = Kind::Unsaved, .leaf = std::string(Py_TYPE(object)->tp_name)};
  }

 private:
  // A key that cannot be saved becomes its class and its position, so that no entry hides another.
  PythonValue read_dict(nb::handle entries, int depth) {
    PythonValue dict{.kind = PythonValue::Kind::Dict};
    for (const auto& [key, value] : nb::borrow<nb::dict>(entries)) {
      PythonValue saved = read(key.ptr(), depth + 1);
      if (!is_exact_key(saved)) {
        saved = {.leaf = "<" + std::string(Py_TYPE(key.ptr())->tp_name) + " " +
                         std::to_string(dict.items.size() / 2) + ">"};
      }
      dict.items.push_back(std::move(saved));
      dict.items.push_back(read(value.ptr(), depth + 1));
    }
    return dict;
  }

  static bool is_exact_key(const PythonValue& key) {
    if (key.kind == PythonValue::Kind::Tuple) return std::ranges::all_of(key.items, is_exact_key);
    return key.kind == PythonValue::Kind::Leaf;
  }

  [[nodiscard]] bool has_room(nb::handle container, int depth) const {
    const Py_ssize_t size =
        PyDict_Check(container.ptr()) ? PyDict_Size(container.ptr()) : Py_SIZE(container.ptr());
    return depth < kMaxInputDepth && values_ + size <= kMostInputValues;
  }

  // The dict of a dict, a dataclass, a namespace, or a UserDict such as a tokenizer's output.
  // Otherwise null.
  static nb::handle entries_of(PyObject* object) {
    if (PyDict_Check(object)) return object;
    const auto type_has = [&](const char* name) {
      return PyObject_HasAttrString(reinterpret_cast<PyObject*>(Py_TYPE(object)), name) != 0;
    };
    if (PyList_Check(object) || PyTuple_Check(object)) return {};
    if (type_has("__dataclass_fields__") ||
        std::string_view(Py_TYPE(object)->tp_name) == "types.SimpleNamespace") {
      const nb::dict fields = own_attributes(object);  // the object keeps it, unless it has slots
      return PyDict_Size(fields.ptr()) > 0 ? nb::handle(fields) : nb::handle();
    }
    const nb::handle data = type_has("keys") ? own_attribute(object, "data") : nb::handle();
    return data && PyDict_Check(data.ptr()) ? data : nb::handle();
  }

  size_t values_ = 0;
};

}  // namespace

void with_module_inputs(const std::function<void(const PythonValue&)>& use) {
  with_interpreter([&] {
    // Module.__call__ takes self, *args and **kwargs.
    std::array<PyObject*, 3> arguments{};
    for_each_frame([&](const Frame& frame) {
      if (!torch_objects.load()->module_call_code.is(reinterpret_cast<PyObject*>(frame.code())))
        return true;
      size_t count = 0;
      frame.for_each_local([&](PyObject* local) {
        if (count < arguments.size()) arguments[count++] = local;
      });
      return true;
    });
    const auto [self, args, kwargs] = arguments;
    if (args == nullptr || kwargs == nullptr) return;
    InputReader reader;
    use({.kind = PythonValue::Kind::Dict,
         .items = {{.leaf = std::string("module")},
                   {.leaf = std::string(Py_TYPE(self)->tp_name)},
                   {.leaf = std::string("args")},
                   reader.read(args, 0),
                   {.leaf = std::string("kwargs")},
                   reader.read(kwargs, 0)}});
  });
}

}  // namespace simple_trace::python
