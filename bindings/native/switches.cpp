// The options, the switches and the guards.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "dump/dump_folder.h"
#include "recording/files/start_marker.h"
#include "session/destination.h"
#include "session/switches.h"
#include "session/tasks.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

// Values cross as bytes, since a path need not be UTF-8.
using ByteItems = std::vector<std::pair<std::string, nb::bytes>>;

void make_settings(Settings* self, const ByteItems& items, bool observed, bool is_exclusive,
                   const nb::bytes& spool, bool is_inherited) {
  OptionItems texts;
  for (const auto& [name, value] : items)
    texts.emplace_back(name, std::string(value.c_str(), value.size()));
  new (self) Settings(parse_options(texts));
  std::tie(self->observed, self->is_exclusive, self->spool, self->is_inherited) =
      std::tuple(observed, is_exclusive, spool.c_str(), is_inherited);
}

ByteItems items_of(const Settings& options) {
  ByteItems items;
  for (const auto& [name, text] : option_items(options))
    items.emplace_back(name, nb::bytes(text.data(), text.size()));
  return items;
}

std::optional<ByteItems> items_if_on(const std::optional<Settings>& options) {
  return options ? std::optional(items_of(*options)) : std::nullopt;
}

// For text in the syntax of SIMPLE_TRACE.
std::optional<ByteItems> items_in_request(const nb::bytes& text) {
  const Request request = parse_request({text.c_str(), text.size()});
  if (request.help) throw std::invalid_argument(options_help());
  return items_if_on(request.options);
}

// The options and the spool of each, for a child that may have another working directory.
std::vector<std::pair<ByteItems, nb::bytes>> sessions_to_inherit() {
  std::vector<std::pair<ByteItems, nb::bytes>> all;
  for (const auto& session : process_wide_sessions()) {
    Settings options = session->options;
    if (!session->destination->console()) options.output = session->destination->given_path();
    if (session->dumps) options.dump = session->dumps->path();
    all.emplace_back(items_of(options), nb::bytes(options.spool.c_str()));
  }
  return all;
}

// The tracer could not be loaded, so the previous recording must not be taken for this run's.
void note_untraced_run(const Settings& options) {
  const std::lock_guard lock(process::mutex());
  if (is_recording(options)) files::leave_start_marker(Destination::named(options.output)->path());
}

// Null if the guard makes no recording.
std::shared_ptr<Destination> recording_of(uint64_t guard) {
  const std::shared_ptr<Session> session = session_of_guard(guard);
  return session && is_recording(session->options) ? session->destination : nullptr;
}

nb::bytes written_path(const Destination& destination) {
  const std::lock_guard lock(process::mutex());
  return nb::bytes(destination.written_path().c_str());
}

}  // namespace

void bind_switches(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Settings>(module, "Settings")
      .def("__init__", make_settings, "items"_a, nb::kw_only(), "observed"_a = false,
           "is_exclusive"_a = false, "spool"_a = nb::bytes(""), "is_inherited"_a = false)
      .def_prop_ro("this_thread", [](const Settings& options) { return options.this_thread; })
      .def_prop_ro("file", [](const Settings& options) {
        return nb::bytes(writes_to_file(options) ? options.output.c_str() : "");
      });
  nb::class_<Destination>(module, "Destination").def("written_path", written_path);
  module.def("recording_of", recording_of);
  module.def("start_file_afresh", [](const Settings& options) {
    const std::lock_guard lock(process::mutex());
    Destination::start_afresh(options.output);
  });
  module.attr("STATUS_OF_BAD_OPTION") = kStatusOfBadOption;
  module.def("parse_request", items_in_request);
  module.def("options_from_environment", [] { return items_if_on(options_from_environment()); });
  module.def("process_wide_sessions", sessions_to_inherit);
  module.def("note_untraced_run", note_untraced_run);
  module.def("traces_any_thread", traces_any_thread);
  module.def("enable", enable);
  module.def("disable", disable_simple_trace);
  module.def("enabled", using_simple_trace);
  module.def("begin_guard", begin_guard);
  module.def("pause_guard", pause_guard);
  module.def("resume_guard", resume_guard);
  module.def("end_guard", end_guard);
  module.def("open_task_scope", open_task_scope);
  module.def("close_task_scope", close_task_scope);
  module.def("mute", mute_this_thread, "by_user"_a);
  module.def("unmute", unmute_this_thread, "by_user"_a);
}

}  // namespace simple_trace::python
