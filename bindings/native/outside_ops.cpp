#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/text.h"
#include "bindings.h"
#include "interpreter.h"
#include "session/hooks.h"
#include "torch_objects.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

constexpr size_t kMaxExtraLength = 1000;

using Arguments = std::vector<std::pair<std::string, bool>>;
using SourcePlace = std::tuple<nb::str, int32_t, bool>;  // file, line, is outside any package

void add_extra(Values& extras, Symbol name, nb::handle value) {
  if (nb::isinstance<nb::list>(value)) {
    extras.add(Value::Kind::List, name).integer = static_cast<int64_t>(nb::len(value));
    for (const nb::handle item : value) add_extra(extras, {}, item);
  } else if (nb::isinstance<nb::float_>(value)) {
    extras.add(Value::Kind::Float, name).real = nb::cast<double>(value);
  } else {
    extras.add(Value::Kind::String, name).text = prefix(file_system_bytes(value), kMaxExtraLength);
  }
}

OutsideOp make_op(const std::string& name, const std::string& kernel, uint16_t traits,
                  const Arguments& arguments, const nb::dict& extras,
                  const std::optional<SourcePlace>& line) {
  OutsideOp op;
  op.op = &Op::intern(Symbol(name), Symbol(kernel), traits);
  for (const auto& [argument, written] : arguments)
    op.arguments.push_back({Symbol(argument), written});
  for (const auto& [key, value] : extras)
    add_extra(op.extras, Symbol(file_system_bytes(key)), value);
  if (line) {
    const auto& [path, number, is_users] = *line;
    const Symbol file(file_system_bytes(path));
    op.site =
        &Site::from_program({{}, file, number, is_users ? file : Symbol(), is_users ? number : 0});
  }
  return op;
}

// The objects must outlive what is returned.
std::vector<OutsideValue> outside_values(nb::handle objects) {
  std::vector<OutsideValue> values;
  if (!PyList_Check(objects.ptr()) && !PyTuple_Check(objects.ptr())) return values;
  values.reserve(nb::len(objects));
  for (const nb::handle object : objects) {
    int64_t integer = 0;
    if (void* tensor = tensor_impl_of(object.ptr())) {
      values.emplace_back(tensor);
    } else if (nb::try_cast(object, integer, /*convert=*/false)) {
      values.emplace_back(integer);
    } else if (PyFloat_Check(object.ptr())) {
      values.emplace_back(PyFloat_AsDouble(object.ptr()));
    } else {
      values.emplace_back();
    }
  }
  return values;
}

// Reports `work(*args, **kwargs)` as a call of `op` with the arguments `shown`.
nb::object run(const OutsideOp& op, nb::handle shown, nb::handle work, const nb::tuple& args,
               nb::handle kwargs) {
  const DispatchHooks& hooks = *dispatch_hooks;
  void* running =
      torch_objects != nullptr ? hooks.enter_outside(op, outside_values(shown)) : nullptr;
  auto result =
      nb::steal(PyObject_Call(work.ptr(), args.ptr(), kwargs.is_none() ? nullptr : kwargs.ptr()));
  if (result) {
    if (running != nullptr) hooks.leave_outside(running, outside_values(result));
    return result;
  }
  nb::python_error error;
  if (running != nullptr) {
    const auto text = nb::steal(PyObject_Str(error.value().ptr()));
    const char* message = text ? PyUnicode_AsUTF8(text.ptr()) : nullptr;
    PyErr_Clear();
    hooks.leave_outside_raising(running, message != nullptr ? message : "");
  }
  throw std::move(error);
}

}  // namespace

void bind_outside_ops(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<OutsideOp>(module, "OutsideOp")
      .def(nb::new_(&make_op), "name"_a, "kernel"_a, "traits"_a, "arguments"_a, "extras"_a,
           "line"_a.none())
      .def("run", run, "shown"_a, "work"_a, "args"_a, "kwargs"_a.none());
  module.attr("GRAPH") = static_cast<int>(Op::kDelegates | Op::kCompiled);
  module.attr("KERNEL") = static_cast<int>(Op::kTorchKernel | Op::kOverwrites | Op::kCompiled);
  module.attr("REPLAY") = static_cast<int>(Op::kTorchKernel | Op::kReplay);
  module.attr("NOTE") = static_cast<int>(Op::kDelegates | Op::kNote);
}

}  // namespace simple_trace::python
