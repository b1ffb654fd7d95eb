#include "job/check_job.h"

#include <sched.h>
#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <future>

#include "base/messages.h"
#include "base/text.h"
#include "event/tensor_ids.h"
#include "job/progress_line.h"
#include "report/value_text.h"

namespace simple_trace {
namespace {

void require_details(const rules::RuleInfo& rule, const recording::Reader& reader) {
  if (const std::string_view option = rule.missing_option(reader.details()); !option.empty()) {
    throw std::runtime_error(
        fmt::format("{} holds no {}: record with SIMPLE_TRACE={},output=run.trace",
                    quote(reader.path().native()),
                    option == "norms"   ? "values"
                    : option == "where" ? "locations"
                                        : option,
                    option));
  }
}

// What reading one recording has shown.
struct ReadRecording {
  Coverage coverage;  // the reader's
  std::vector<GapCount> gaps{};
  std::optional<rules::CheckedRecording> checked{};
};

ReadRecording check_recording(const recording::Job::Member& member, const rules::Analysis& analysis,
                              const rules::Setup& setup, const CheckRequest& request,
                              bool shows_progress) {
  recording::Reader reader(member.path, model::reading_options());
  model::Run run(analysis.parts, reader, member.exit);
  const std::shared_ptr<void> watcher = request.watch ? request.watch(run) : nullptr;
  // A file with no calls does not say what it was recorded with.
  if (!reader.start_ns() && (member.is_helper || reader.coverage().incomplete())) {
    run.end_recording();
    return {reader.coverage()};
  }
  if (analysis.rules.size() == 1) require_details(*analysis.rules.front(), reader);
  if (!request.wants_ids) reader.want_values(analysis.reads_values_of);
  TensorIds ids;
  rules::Checker checker(analysis, setup, run);
  ProgressLine progress(shows_progress && !request.is_quiet);
  while (const recording::ReadEvent* event = reader.next()) {
    if (request.wants_ids) recording::number_tensors(*event, ids);
    run.add(*event);
    progress.tick(reader);
  }
  run.end_recording();
  return {reader.coverage(), reader.gaps(), checker.take_recording()};
}

// Each holds a file open, and some megabytes. Two spare ones keep the cores busy while the oldest
// is awaited.
size_t recordings_at_once() {
  constexpr int kMostCores = 64;
  cpu_set_t allowed;
  const int cores =
      sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : kMostCores;
  return std::min(cores, kMostCores) + 2;
}

void report_warnings(std::span<const std::string> warnings) {
  constexpr size_t kMostShown = 5;
  for (const std::string& warning : warnings.first(std::min(warnings.size(), kMostShown)))
    report("warning: " + warning);
  if (warnings.size() > kMostShown)
    report(fmt::format("warning: and {} more like these", warnings.size() - kMostShown));
}

std::set<std::string> ignored_when_recorded(const recording::Job& job) {
  recording::Reader reader(job.members.front().path, {.only_ends = true});
  reader.next();
  return reader.ignored_lines();
}

// Takes the values of `ignore=` that have matched out of `unmatched`.
Report check_one_run(const recording::Job& job, const rules::Analysis& analysis,
                     const CheckRequest& request, std::vector<std::string>& unmatched) {
  const std::set<std::string> recorded = ignored_when_recorded(job);
  std::vector<std::string> ignore = request.ignore;
  ignore.insert(ignore.end(), recorded.begin(), recorded.end());
  const rules::Setup setup{.ignored = rules::ignoring(ignore), .lists_all = request.lists_all};
  Report report{.coverage = job.coverage(), .missing_ranks = job.missing_ranks, .notes = job.notes};
  if (!recorded.empty())
    report.notes.push_back(
        escaped(fmt::format("it was recorded with ignore={}", fmt::join(recorded, ","))));
  model::Run empty(analysis.parts);
  rules::JobChecker checker(analysis, setup, empty);
  Coverage of_recordings;
  const size_t count = job.members.size();
  ProgressLine progress(count > 1 && !request.is_quiet);
  std::deque<std::future<ReadRecording>> running;
  for (size_t done = 0; done < count; ++done) {
    while (running.size() < std::min(recordings_at_once(), count - done)) {
      running.push_back(std::async(std::launch::async, [&, next = done + running.size()] {
        return check_recording(job.members[next], analysis, setup, request, count == 1);
      }));
    }
    ReadRecording read = running.front().get();
    running.pop_front();
    of_recordings.add(read.coverage);
    add_gaps(read.gaps, report.gaps);
    if (read.checked) checker.add(*std::move(read.checked));
    progress.show(static_cast<double>(done) / static_cast<double>(count));
  }
  progress.erase();
  if (!request.is_quiet) report_warnings(of_recordings.losses());
  report.coverage.add(of_recordings);
  if (!analysis.is_report) {  // which needs no values
    add_gaps(report.gaps, report.coverage);
    checker.job().extent.add_blind_spots_to(report.coverage);
    report.extent = checker.job().extent.text(count);
  }
  checker.finish(report);
  std::erase_if(unmatched,
                [&](const std::string& value) { return setup.ignored->has_matched(value); });
  return report;
}

}  // namespace

Report check_job(const recording::Job& job, const rules::Analysis& analysis,
                 const CheckRequest& request) {
  std::vector<std::string> unmatched = request.ignore;
  Report report = check_one_run(job, analysis, request, unmatched);
  CheckRequest without_watch = request;
  without_watch.watch = nullptr;
  for (const recording::Job& earlier :
       analysis.rules.size() > 1 ? std::span(job.troubled) : std::span<const recording::Job>()) {
    const std::string run = earlier.members.front().path;
    for (Finding& finding : check_one_run(earlier, analysis, without_watch, unmatched).findings) {
      finding.message =
          fmt::format("In an earlier run, that of {}: {}", quote(run), finding.message);
      finding.extra_json["earlier_run"] = run;
      report.findings.push_back(std::move(finding));
    }
  }
  std::ranges::stable_partition(report.findings, &Finding::certain);
  for (const std::string& value : unmatched)
    report.notes.push_back("--" + rules::IgnoreList::complaint_about(value));
  return report;
}

}  // namespace simple_trace
