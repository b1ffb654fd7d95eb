#include "base/console.h"
#include "bindings.h"
#include "interpreter.h"
#include "module_tree.h"
#include "session/hooks.h"
#include "stack_reader.h"
#include "torch_landmarks.h"
#include "training_objects.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

nb::object console_function(const char* name) {
  return nb::module_::import_("torch_simple_trace._console").attr(name);
}

bool prints_to_descriptor(Console console) {
  bool does = true;
  with_interpreter([&] {
    does = nb::cast<bool>(console_function("prints_to_descriptor")(static_cast<int>(console)));
  });
  return does;
}

bool write_to_console(Console console, std::string_view text) {
  bool went_somewhere = true;
  with_interpreter([&] {
    went_somewhere = nb::cast<bool>(
        console_function("write")(static_cast<int>(console), nb::bytes(text.data(), text.size())));
  });
  return went_somewhere;
}

std::string_view class_name(const void* object) {
  return static_cast<const PyObject*>(object)->ob_type->tp_name;
}

bool is_parameter(const void* address) {
  const TorchLandmarks* torch = landmarks;
  auto* object = static_cast<PyObject*>(const_cast<void*>(address));
  return torch != nullptr && !nb::handle(object).type().is(torch->tensor_type) &&
         is_instance(object, torch->parameter_type);
}

constexpr PythonConsole kConsole{prints_to_descriptor, write_to_console};
constexpr Host kHost{class_name,
                     read_stack,
                     mark_module_call,
                     with_stepping_optimizer,
                     is_parameter,
                     name_visible_parameters,
                     for_each_saved_tensor,
                     ranks_of_group};

}  // namespace

void install_host() {
  python_console = &kConsole;
  host = &kHost;
}

}  // namespace simple_trace::python
