#pragma once

#include <sstream>

#include "analysis/diff/compare.h"
#include "analysis/diff/node_stream.h"
#include "analysis/diff/report.h"
#include "analysis/summary/summary.h"
#include "format/json.h"
#include "format/perfetto.h"
#include "format/report.h"
#include "format/text_trace.h"
#include "recording/read/job.h"
#include "recording/read/table.h"
#include "recording/read/whole_calls.h"
#include "session/consumers.h"

// Passes a file through every consumer of recordings. Returns how many events it held.
inline size_t read_everything(const std::filesystem::path& path) {
  using namespace simple_trace;
  size_t events = 0;
  try {
    const auto job = recording::Job::at(path.native());
    (void)job.notes_to_print();
    (void)job.coverage();
    recording::Reader reader(path, analysis::reading_options());
    analysis::RunSummary summary(analysis::RunSummary::By::Module);
    std::vector<std::unique_ptr<analysis::Analysis>> analyses;
    for (const analysis::Kind* kind : analysis_kinds()) analyses.push_back(kind->make());
    for (; const recording::ReadEvent* event = reader.next(); ++events) {
      for (const auto& analysis : analyses) analysis->add(*event);
      if (event->kind == recording::ReadEvent::Kind::Sighting) continue;
      const TextStyle style{{true, {true, true}, true, true}};
      Finding finding;
      add_inputs(finding, *event->call);
      std::string text = finding_text(finding);
      append_call_line(text, *event->call, style);
      append_step_out_line(text, *event->call, style);
      summary.add(*event);
    }
    (void)summary.rows();
    for (size_t i = 0; i < analyses.size(); ++i) {
      std::unique_ptr<analysis::Analysis>& analysis = analyses[i];
      analysis->end_recording(reader);
      if (analysis->merges()) {
        const auto part = std::exchange(analysis, analysis_kinds()[i]->make());
        analysis->merge(*part);
      }
      analysis->finish();
      const Report report{analysis->take_findings()};
      (void)analysis->text(report, /*all=*/true);
      json_text(analysis->json(report, /*all=*/true));
    }

    recording::Reader again(path);
    recording::CallsInOrder calls(again);
    std::ostringstream out;
    PerfettoWriter timeline(out);
    while (const auto whole = calls.next()) {
      call_json_text(whole->call, whole->returned);
      timeline.add(*whole);
    }

    for (recording::TableReader table({path}); table.next_batch() > 0;) continue;

    const std::filesystem::path other = SIMPLE_TRACE_FIXTURES "/version1.trace";
    recording::Reader left(path, analysis::diff::reading_options());
    recording::Reader right(other, analysis::diff::reading_options());
    const analysis::diff::DiffReport report(
        analysis::diff::compare(left, right, {.by_module = true}), path, other);
    finding_text(report.finding(/*by_module=*/true));
    (void)report.json(/*by_module=*/true);

    const std::filesystem::path with_rows = SIMPLE_TRACE_FIXTURES "/version2_rows_a.trace";
    recording::Reader regrouped(path, analysis::diff::reading_options());
    recording::Reader whole(with_rows, analysis::diff::reading_options());
    (void)analysis::diff::compare(regrouped, whole, {.by_module = true});
  } catch (const recording::Refusal&) {
    return events;
  }
  return events;
}
