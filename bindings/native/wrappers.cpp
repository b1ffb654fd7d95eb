// Wraps functions of the standard library. The wrapper is a built-in function like the original, so
// it does not bind as a method, adds no frame to a traceback, and is pickled by its name.

#include <nanobind/stl/string.h>

#include "base/symbol.h"
#include "bindings.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

// A hook fails if the arguments are wrong, and then the original raises its own error.
// Returns false only for an interrupt.
bool run_hook(nb::handle hook, nb::handle args, PyObject* kwargs) {
  if (hook.is_none() || nb::steal(PyObject_Call(hook.ptr(), args.ptr(), kwargs))) return true;
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) return false;
  PyErr_Clear();
  return true;
}

PyObject* call_wrapped(PyObject* self, PyObject* args, PyObject* kwargs) try {
  const nb::handle state(self);
  if (!run_hook(state.attr("before"), args, kwargs)) return nullptr;
  auto result = nb::steal(PyObject_Call(nb::getattr(state, "original").ptr(), args, kwargs));
  const nb::error_scope error_of_original;
  run_hook(state.attr("after"), nb::make_tuple(result ? result : nb::none()) + nb::handle(args),
           kwargs);
  return result.release().ptr();
} catch (nb::python_error& error) {
  error.restore();
  return nullptr;
}

// `before` gets the arguments. `after` gets the result, or None after an error, and then those.
void wrap(const nb::module_& module, const std::string& name, const nb::object& before,
          const nb::object& after) {
  const nb::object original = module.attr(name.c_str());
  const nb::object module_name = module.attr("__name__");
  // Python treats a built-in function as a method unless its `self` is a module.
  const auto state = nb::steal(PyModule_NewObject(module_name.ptr()));
  state.attr("original") = original;
  state.attr("before") = before;
  state.attr("after") = after;
  // It must outlive the function, which lasts as long as the process.
  auto* definition =
      new PyMethodDef{Symbol(name).text().data(),
                      reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_wrapped)),
                      METH_VARARGS | METH_KEYWORDS,
                      PyCFunction_Check(original.ptr())
                          ? reinterpret_cast<PyCFunctionObject*>(original.ptr())->m_ml->ml_doc
                          : nullptr};
  module.attr(name.c_str()) =
      nb::steal(PyCFunction_NewEx(definition, state.ptr(), module_name.ptr()));
}

}  // namespace

void bind_wrappers(nb::module_& module) {
  using namespace nb::literals;
  module.def("wrap", wrap, "module"_a, "name"_a, nb::kw_only(), "before"_a = nb::none(),
             "after"_a = nb::none());
}

}  // namespace simple_trace::python
