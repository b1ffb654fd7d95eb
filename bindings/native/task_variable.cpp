#include "task_variable.h"

#include "interpreter.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

PyObject* task_variable = nullptr;

}  // namespace

void set_task_variable(nb::object variable) {
  task_variable = variable.release().ptr();
}

// Only the thread itself changes this, so it can be read without the interpreter lock.
uint64_t context_version() {
  const PyThreadState* state = interpreter_is_usable() ? PyGILState_GetThisThreadState() : nullptr;
  return state != nullptr ? state->context_ver : 0;
}

std::vector<uint64_t> task_scopes() {
  std::vector<uint64_t> scopes;
  with_interpreter([&] {
    for (const nb::handle scope : nb::tuple(nb::handle(task_variable).attr("get")()))
      scopes.push_back(nb::cast<uint64_t>(scope));
  });
  return scopes;
}

}  // namespace simple_trace::python
