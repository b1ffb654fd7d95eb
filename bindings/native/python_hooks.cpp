#include "base/console.h"
#include "bindings.h"
#include "interpreter.h"
#include "module_inputs.h"
#include "module_tree.h"
#include "session/hooks.h"
#include "stack_reader.h"
#include "torch_objects.h"
#include "training_objects.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

nb::handle task_variable;  // the context variable of _tasks.py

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
  const TorchObjects* torch = torch_objects;
  auto* object = static_cast<PyObject*>(const_cast<void*>(address));
  return torch != nullptr && !nb::handle(object).type().is(torch->tensor_type) &&
         is_instance(object, torch->parameter_type);
}

// Both modules keep the name in `_name`. Calling them would run Python code inside an op.
PythonNames python_names() {
  PythonNames names;
  // A thread that Python has never seen must not wait for the interpreter.
  if (PyGILState_GetThisThreadState() == nullptr) return names;
  with_interpreter([&] {
    const auto variable = [](const char* module, const char* name) {
      PyObject* found = PyDict_GetItemString(PyImport_GetModuleDict(), module);
      return found != nullptr ? own_attribute(found, name) : nb::handle();
    };
    const auto name_of = [](nb::handle object) {
      const nb::handle name = object ? own_attribute(object.ptr(), "_name") : nb::handle();
      return name && PyUnicode_Check(name.ptr()) ? file_system_bytes(name) : "";
    };
    if (const nb::handle threads = variable("threading", "_active"))
      names.thread =
          name_of(PyDict_GetItem(threads.ptr(), nb::int_(PyThread_get_thread_ident()).ptr()));
    names.process = name_of(variable("multiprocessing.process", "_current_process"));
  });
  if (names.process == "MainProcess") names.process.clear();
  if (names.thread.starts_with("Dummy-")) names.thread.clear();  // Python did not start it
  return names;
}

// Only the thread itself changes this, so it can be read without the interpreter lock.
uint64_t context_version() {
  const PyThreadState* state = interpreter_is_usable() ? PyGILState_GetThisThreadState() : nullptr;
  return state != nullptr ? state->context_ver : 0;
}

std::vector<uint64_t> task_scopes() {
  std::vector<uint64_t> scopes;
  with_interpreter([&] {
    for (const nb::handle scope : nb::tuple(task_variable.attr("get")()))
      scopes.push_back(nb::cast<uint64_t>(scope));
  });
  return scopes;
}

constexpr PythonConsole kConsole{prints_to_descriptor, write_to_console};
constexpr PythonHooks kPythonHooks{class_name,
                                   read_stack,
                                   model_call,
                                   backward_caller,
                                   receives_batch,
                                   mark_module_call,
                                   with_stepping_optimizer,
                                   may_an_optimizer_hold,
                                   is_parameter,
                                   name_visible_parameters,
                                   for_each_saved_tensor,
                                   ranks_of_group,
                                   python_names,
                                   with_module_inputs,
                                   local_part_of,
                                   placements_of,
                                   visible_replicas,
                                   context_version,
                                   task_scopes};

}  // namespace

void install_python_hooks(nb::module_& module) {
  module.def("set_task_variable", [](nb::object variable) { task_variable = variable.release(); });
  python_console = &kConsole;
  python_hooks = &kPythonHooks;
}

}  // namespace simple_trace::python
