// Tells the live checkers how a program ends, and hands their findings to Python.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/escaping.h"
#include "base/leaked_singleton.h"
#include "bindings.h"
#include "check/live_checker.h"
#include "report/json.h"
#include "session/switches.h"
#include "stack_reader.h"
#include "torch_objects.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

std::vector<std::shared_ptr<rules::LiveChecker>> checkers_of(
    const std::shared_ptr<Session>& session) {
  std::vector<std::shared_ptr<rules::LiveChecker>> checkers;
  if (!session) return checkers;
  for (const Session::Receiver& receiver : session->consumers()) {
    if (auto live = std::dynamic_pointer_cast<rules::LiveChecker>(receiver.consumer))
      checkers.push_back(std::move(live));
  }
  return checkers;
}

nb::bytes report_of(const Finding& finding) {
  const std::string text = finding_message(finding);
  return nb::bytes(text.data(), text.size());
}

// The JSON and the text of the first certain finding.
std::optional<std::pair<std::string, nb::bytes>> take_first_finding(uint64_t guard) {
  for (const auto& live : checkers_of(session_of_guard(guard))) {
    if (const auto finding = live->take_first_finding())
      return std::pair(json_text(finding_json(*finding)), report_of(*finding));
  }
  return std::nullopt;
}

// Whether each is certain, and its text.
std::vector<std::pair<bool, nb::bytes>> take_collected(uint64_t guard) {
  std::vector<std::pair<bool, nb::bytes>> reports;
  const std::shared_ptr<Session> session = session_of_guard(guard);
  for (const auto& live : checkers_of(session)) {
    for (const Finding& finding : live->take_collected())
      reports.emplace_back(finding.certain, report_of(finding));
  }
  if (const auto incomplete = session ? session->coverage().incomplete() : std::nullopt)
    reports.emplace_back(false, nb::bytes(escaped(*incomplete).c_str()));
  return reports;
}

// The last one whose handler called sys.exit(). The exception itself would keep its tensors alive.
std::pair<ExceptionEvent, PythonStack>& last_exit() {
  return leaked_singleton([] { return std::pair<ExceptionEvent, PythonStack>(); });
}

void note_python_exception(ExceptionEvent::Reach reach, std::string type, std::string message,
                           std::string causes, nb::handle traceback, const QuotedFrames& quoted,
                           const nb::list& unused_parameters, uint64_t guard) {
  PythonStack stack = read_traceback(traceback.ptr());
  if (!quoted.empty()) stack.site = &continued_by(*stack.site, quoted);
  ExceptionEvent exception{reach, std::move(type), std::move(message), std::move(causes)};
  const DispatchHooks* hooks = dispatch_hooks;
  for (const nb::handle parameter : unused_parameters) {
    if (void* tensor = hooks != nullptr ? tensor_impl_of(parameter.ptr()) : nullptr)
      hooks->describe_parameter(tensor,
                                exception.raising.arguments.add(Value::Kind::Tensor).tensor);
  }
  if (reach == ExceptionEvent::Reach::Exit) last_exit() = {exception, stack};
  const nb::gil_scoped_release unlocked;
  note_exception(exception, stack, guard);
}

void confirm_exit() {
  auto [exception, stack] = last_exit();
  exception.reach = ExceptionEvent::Reach::Process;
  note_exception(std::move(exception), stack, 0);
}

}  // namespace

void bind_findings(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<ExceptionEvent::Reach>(module, "Reach")
      .value("PROCESS", ExceptionEvent::Reach::Process)
      .value("TASK", ExceptionEvent::Reach::Task)
      .value("BLOCK", ExceptionEvent::Reach::Block)
      .value("EXIT", ExceptionEvent::Reach::Exit)
      .value("THREAD", ExceptionEvent::Reach::Thread);
  module.def("note_exception", note_python_exception, "reach"_a, "kind"_a, "message"_a, "causes"_a,
             "traceback"_a.none(), "quoted"_a, "unused_parameters"_a, "guard"_a);
  module.def("confirm_exit", confirm_exit, nb::call_guard<nb::gil_scoped_release>());
  module.def("take_first_finding", take_first_finding);
  module.def("take_collected", take_collected);
  module.def("flush", flush_active_sessions, nb::call_guard<nb::gil_scoped_release>());
  module.def("start_afresh", start_afresh, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace simple_trace::python
