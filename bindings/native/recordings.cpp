#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "job/check_job.h"
#include "page/page.h"
#include "recording/read/job.h"
#include "recording/read/table.h"
#include "recording/read/whole_calls.h"
#include "report/json.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

struct Calls {
  explicit Calls(const nb::bytes& path)
      : job(recording::Job::at(path.c_str())), reader(job.paths()) {}

  recording::Job job;
  recording::Reader reader;
  recording::CallsInOrder in_order{reader};
};

nb::list as_bytes(const std::vector<std::string>& texts) {
  nb::list all;
  for (const std::string& text : texts) all.append(nb::bytes(text.data(), text.size()));
  return all;
}

// It is valid until the next batch.
nb::object view_of(std::string_view buffer) {
  char* data = const_cast<char*>(buffer.empty() ? "" : buffer.data());
  return nb::steal(PyMemoryView_FromMemory(data, std::ssize(buffer), PyBUF_READ));
}

void bind_table_reader(nb::module_& module) {
  using recording::Column;
  using recording::TableReader;
  nb::enum_<Column::Type>(module, "ColumnType")
      .value("INTEGER", Column::Type::Integer)
      .value("REAL", Column::Type::Real)
      .value("FLAG", Column::Type::Flag)
      .value("TEXT", Column::Type::Text)
      .value("INTEGERS", Column::Type::Integers);
  nb::class_<TableReader>(module, "TableReader")
      .def("__init__",
           [](TableReader* self, const std::vector<nb::bytes>& given) {
             std::vector<std::filesystem::path> paths;
             paths.reserve(given.size());
             for (const nb::bytes& path : given) paths.emplace_back(path.c_str());
             new (self) TableReader(std::move(paths));
           })
      .def("next_batch", &TableReader::next_batch, nb::call_guard<nb::gil_scoped_release>())
      .def("columns",
           [](TableReader& reader) {
             nb::list columns;
             for (Column& column : reader.columns()) {
               nb::list buffers;
               for (const std::string_view buffer : column.buffers())
                 buffers.append(view_of(buffer));
               columns.append(nb::make_tuple(std::string(column.name), column.type, buffers));
             }
             return columns;
           })
      .def("warnings", [](const TableReader& reader) { return as_bytes(reader.warnings()); });
}

// The JSON of `simple-trace check`, with its text as "report".
std::string check_as_json(const nb::bytes& path) {
  auto job = recording::Job::at(path.c_str());
  job.add_workers();
  const Report report = check_job(job, rules::kCheck, {.wants_ids = true, .is_quiet = true});
  Json json = check_json(report);
  json["report"] = report_text(report, kNothingFound);
  return json_text(json);
}

std::string page_of(const nb::bytes& path, uint64_t most_calls) {
  page::Page page(most_calls, /*is_quiet=*/true);
  page.add_job(recording::Job::at(path.c_str()));
  return page.html();
}

}  // namespace

void bind_recordings(nb::module_& module) {
  nb::class_<Calls>(module, "Calls")
      .def(nb::init<const nb::bytes&>())
      .def("next_json",
           [](Calls& calls) {
             const auto whole = calls.in_order.next();
             return whole ? std::optional(call_json_text(whole->call, whole->returned))
                          : std::nullopt;
           })
      .def("warnings", [](const Calls& calls) {
        std::vector<std::string> all = calls.reader.warnings();
        std::ranges::copy(calls.job.notes_to_print(), std::back_inserter(all));
        return as_bytes(all);
      });
  module.def(
      "recordings_at",
      [](const nb::bytes& path, bool is_whole_job) {
        const auto job = recording::Job::at(path.c_str());
        const auto paths = job.paths();
        return std::pair(as_bytes({paths.begin(), paths.end()}),
                         as_bytes(is_whole_job ? job.notes_to_print() : job.notes));
      },
      nb::arg("path"), nb::arg("is_whole_job"));
  module.def("check_recording", check_as_json, nb::call_guard<nb::gil_scoped_release>());
  module.def("page_of", page_of, nb::call_guard<nb::gil_scoped_release>());
  bind_table_reader(module);
}

}  // namespace simple_trace::python
