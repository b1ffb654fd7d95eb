#pragma once

#include <sstream>

#include "diff/compare.h"
#include "diff/node_stream.h"
#include "diff/report.h"
#include "page/trace_rows.h"
#include "recording/read/follower.h"
#include "recording/read/job.h"
#include "recording/read/table.h"
#include "recording/read/whole_calls.h"
#include "report/json.h"
#include "report/perfetto.h"
#include "report/report.h"
#include "report/text_trace.h"
#include "rules/registry.h"
#include "summary/summary.h"
#include "tree/tree_printer.h"

// Passes a file through every consumer of recordings. Returns how many events it held.
inline size_t read_everything(const std::filesystem::path& path) {
  using namespace simple_trace;
  size_t events = 0;
  try {
    const auto job = recording::Job::at(path.native());
    (void)job.notes_to_print();
    (void)job.coverage();
    recording::Reader reader(path, model::reading_options());
    RunSummary summary(RunSummary::By::Module);
    std::vector all(rules::kCheck.rules.begin(), rules::kCheck.rules.end());
    all.push_back(rules::kMemoryReport.rules.front());
    const rules::Analysis everything{all, rules::kCheck.parts};
    const rules::Setup setup{.ignored = rules::ignoring({}), .lists_all = true};
    model::Run run(everything.parts, reader);
    // The rules must survive any events, whatever the file claims to have been recorded with.
    run.process.details = {.shapes = true,
                           .stats = {.summary = true},
                           .where = true,
                           .training = true,
                           .memory = true};
    tree::TreePrinter tree({}, [](const Call& /*call*/) { return true; });
    rules::Checker checker(everything, setup, run);
    for (; const recording::ReadEvent* event = reader.next(); ++events) {
      run.add(*event);
      if (event->kind == recording::ReadEvent::Kind::TrainingEvent) continue;
      const TextStyle style{{true, {true, true}, true, true}};
      Finding finding;
      add_inputs(finding, *event->call);
      std::string text = finding_text(finding);
      append_call_line(text, *event->call, style);
      append_step_out_line(text, *event->call, style);
      summary.add(*event);
      event->kind == recording::ReadEvent::Kind::CallInto
          ? tree.begin(*event->call)
          : tree.end(*event->call, event->returned());
    }
    tree.flush();
    (void)summary.rows();
    run.end_recording();
    model::Run empty(everything.parts);
    rules::JobChecker of_job(everything, setup, empty);
    of_job.add(checker.take_recording());
    Report found;
    of_job.finish(found);
    (void)report_text(found, kNothingFound);
    for (const Finding& finding : found.findings) json_text(finding_json(finding));
    json_text(found.extra_json);

    recording::Reader again(path);
    recording::CallsInOrder calls(again);
    std::ostringstream out;
    PerfettoWriter timeline(out, 0);
    for (const Finding& finding : found.findings) timeline.add_finding(finding);
    while (const auto whole = calls.next()) {
      call_json_text(whole->call, whole->returned);
      timeline.add(*whole);
    }
    timeline.finish();
    json_text(page::trace_json(path, events / 2, {}, 100));
    (void)recording::Neighbourhood::find(path, "5");
    recording::Follower follower;
    for (const bool is_running : {true, false})
      follower.poll(path, is_running, [](const auto& /*event*/) { return true; });

    for (recording::TableReader table({path}); table.next_batch() > 0;) continue;

    const std::filesystem::path other = SIMPLE_TRACE_FIXTURES "/version1.trace";
    recording::Reader left(path, diff::reading_options());
    recording::Reader right(other, diff::reading_options());
    const diff::DiffReport report(diff::compare(left, right, {.by_module = true}), path, other);
    finding_text(report.finding(/*by_module=*/true));
    (void)report.json(/*by_module=*/true);

    const std::filesystem::path with_rows = SIMPLE_TRACE_FIXTURES "/version2_rows_a.trace";
    recording::Reader regrouped(path, diff::reading_options());
    recording::Reader whole(with_rows, diff::reading_options());
    (void)diff::compare(regrouped, whole, {.by_module = true});
  } catch (const recording::Refusal&) {
    return events;
  }
  return events;
}
