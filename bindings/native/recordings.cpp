#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "format/json.h"
#include "format/report.h"
#include "recording/read/job.h"
#include "recording/read/whole_calls.h"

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
        nb::list all;
        for (const std::string& text : calls.reader.warnings()) all.append(nb::bytes(text.c_str()));
        for (const GapCount& gap : calls.reader.gaps())
          all.append(nb::bytes(gap_text(gap).c_str()));
        for (const std::string& note :
             calls.job.from_folder ? calls.job.all_notes() : calls.job.notes)
          all.append(nb::bytes(note.c_str()));
        return all;
      });
}

}  // namespace simple_trace::python
