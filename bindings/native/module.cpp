#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <simple_trace/simple_trace.h>

#include <cstdlib>

#include "base/console.h"
#include "base/coverage.h"
#include "base/escaping.h"
#include "base/mailbox.h"
#include "base/messages.h"
#include "bindings.h"
#include "event/op_facts.h"
#include "interpreter.h"
#include "session/destination.h"
#include "session/hooks.h"
#include "session/switches.h"
#include "stack_reader.h"
#include "torch_objects.h"
#include "training_objects.h"

namespace nb = nanobind;
namespace st = simple_trace;

namespace {

// Only the facts that the Python package asks about.
void bind_op_facts(nb::module_& module) {
  nb::enum_<st::Fact>(module, "Fact")
      .value("CHANNELS_FIRST", st::Fact::ChannelsFirst)
      .value("CLAMPS_BELOW", st::Fact::ClampsBelow)
      .value("CONVOLUTION", st::Fact::Convolution)
      .value("ENDS_CONVERSION", st::Fact::EndsConversion)
      .value("RELU", st::Fact::Relu)
      .value("THRESHOLD", st::Fact::Threshold)
      .value("UNITS_LAST", st::Fact::UnitsLast);
  module.def("op_has",
             [](const std::string& op, st::Fact fact) { return st::Facts::of(op).has(fact); });
  module.def("names_with_facts", st::names_with_facts);
}

void set_torch_objects(const nb::dict& given) {
  using st::python::file_system_bytes;
  auto* torch_objects = new st::python::TorchObjects{
      .tensor_type = given["tensor_type"],
      .tensor_offset = nb::cast<size_t>(given["tensor_offset"]),
      .parameter_type = given["parameter_type"],
      .module_type = given["module_type"],
      .optimizer_type = given["optimizer_type"],
      .module_call_code = given["module_call_code"],
      .run_backward_code = given["run_backward_code"],
      .grad_code = given["grad_code"],
      .optimizer_step_code = given["optimizer_step_code"],
      .current_node = given["current_node"],
      .saved_tensor_prefix = file_system_bytes(given["saved_tensor_prefix"]),
      .children_attribute = file_system_bytes(given["children_attribute"]),
      .parameters_attribute = file_system_bytes(given["parameters_attribute"]),
      .buffers_attribute = file_system_bytes(given["buffers_attribute"]),
      .sharded_mixin = file_system_bytes(given["sharded_mixin"]),
      .replicating_class = file_system_bytes(given["replicating_class"]),
      .replicated_attribute = file_system_bytes(given["replicated_attribute"]),
      .hooks_attribute = file_system_bytes(given["hooks_attribute"]),
      .distributed_class = file_system_bytes(given["distributed_class"]),
      .spec_attribute = file_system_bytes(given["spec_attribute"]),
      .graph_class = file_system_bytes(given["graph_class"]),
      .checks_folder = file_system_bytes(given["checks_folder"]),
      .checkpoint_file = file_system_bytes(given["checkpoint_file"]),
      .standard_library = file_system_bytes(given["standard_library"])};
  for (const nb::handle part : given["hidden_files"])
    torch_objects->hidden_files.push_back(file_system_bytes(part));
  for (const nb::handle row : given["labels"]) {
    torch_objects->labels.push_back({file_system_bytes(row[0]), file_system_bytes(row[1]),
                                     st::Symbol(file_system_bytes(row[2]))});
  }
  for (const auto& [wrapper, child] : nb::dict(given["wrappers"]))
    torch_objects->wrappers.emplace(file_system_bytes(wrapper), file_system_bytes(child));
  for (const auto& [type, attribute] : nb::dict(given["local_attributes"]))
    torch_objects->local_attributes.emplace(file_system_bytes(type), file_system_bytes(attribute));
  st::python::torch_objects = torch_objects;
}

void translate_error(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const std::invalid_argument& error) {
    PyErr_Format(PyExc_ValueError, "%s", error.what());  // tolerates a path that is not UTF-8
  }
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  st::python::install_python_hooks(module);

  module.def("step", st::step);
  module.def("note_optimizer", st::python::note_optimizer, nb::arg("optimizer").none());
  module.def("mailbox_address", st::mailbox::address);
  module.def("join_mailbox", st::mailbox::join);
  module.def("set_group_tables", st::python::set_group_tables);
  module.def("finish", st::finish_tracing, nb::call_guard<nb::gil_scoped_release>());
  module.def("exit_at_once", st::exit_at_once, nb::call_guard<nb::gil_scoped_release>());
  module.def("note_exit", st::Destination::note_exit);
  module.def("note_exec", st::Destination::note_exec);
  module.def("note_is_worker", st::process::note_is_worker);
  module.def("trust_console", [](int number) {
    st::trust_console(number == 1 ? st::Console::Out : st::Console::Err);
  });
  module.def("set_torch_objects", set_torch_objects);
  bind_op_facts(module);
  st::python::bind_switches(module);
  st::python::bind_wrappers(module);
  st::python::bind_findings(module);
  st::python::bind_recordings(module);
  st::python::bind_outside_ops(module);

  module.def("suppress_key",
             [](bool suppressed) { return st::dispatch_hooks.load()->suppress_key(suppressed); });
  module.def("count_captures",
             [](int change) { st::dispatch_hooks.load()->count_captures(change); });
  module.def("owner_rank_of", [](const nb::bytes& file) {
    return st::python::owner_rank_of({file.c_str(), file.size()});
  });
  module.def("rank", st::process::rank);
  module.def("join_job", st::join_job);
  module.def("report", [](const nb::bytes& text) { st::report({text.c_str(), text.size()}); });
  module.def("lose_in_process", [](const nb::bytes& text) {
    st::lose_in_process({text.c_str(), text.size()});
    st::report_queued();
  });
  module.def("lose_in_active_sessions", [](const nb::bytes& text) {
    st::Coverage lost;
    lost.lose({text.c_str(), text.size()});
    for (const auto& session : st::active_sessions()) session->add_to_coverage(lost);
  });
  module.def("escaped", [](const std::string& text) { return st::escaped(text); });
  module.def("stop_using_interpreter", st::python::stop_using_interpreter);
  module.def("owners_variable", [] {
    const char* value = std::getenv(st::files::kOwnersVariable);
    return std::pair(nb::bytes(st::files::kOwnersVariable),
                     nb::bytes(value != nullptr ? value : ""));
  });
  module.def("dispatch_key_name", [] { return st::dispatch_hooks.load()->key_name(); });
}
