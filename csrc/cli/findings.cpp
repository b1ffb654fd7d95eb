#include "findings.h"

#include <sched.h>
#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <future>

#include "analysis/extent.h"
#include "base/text.h"
#include "progress.h"
#include "report/value_text.h"

namespace simple_trace::cli {
namespace {

void check_details(const analysis::Kind& kind, const recording::Reader& reader) {
  if (const std::string_view option = missing_option(kind, reader.details()); !option.empty()) {
    throw std::runtime_error(
        fmt::format("{} holds no {}: record with SIMPLE_TRACE={},output=run.trace",
                    quote(reader.path().native()),
                    option == "norms"   ? "values"
                    : option == "where" ? "locations"
                                        : option,
                    option));
  }
}

// What reading one recording has shown, besides its findings.
struct Reading {
  std::unique_ptr<analysis::Analysis> part{};
  Coverage coverage{};
  analysis::Extent extent{};
  std::vector<GapCount> gaps{};
  bool trimmed = false;
};

Reading feed(analysis::Analysis& analysis, const analysis::Kind& kind,
             const recording::Job::Member& member, bool shows_progress) {
  recording::Reader reader(member.path, analysis::reading_options());
  // A file with no calls does not say what it was recorded with.
  const bool is_empty = !reader.start_ns();
  if (is_empty && (member.is_helper || reader.coverage().incomplete()))
    return {.coverage = reader.coverage()};
  check_details(kind, reader);
  ProgressLine progress(shows_progress);
  reader.want_values(analysis.begin_recording(reader, member.exit));
  analysis::Extent extent;
  while (const recording::ReadEvent* event = reader.next()) {
    analysis.add(*event);
    extent.add(*event);
    progress.tick(reader);
  }
  analysis.end_recording(reader);
  Reading reading{nullptr, reader.coverage(), extent, reader.gaps(), reader.trimmed()};
  skip_if_without_where(kind, reader.details(), reading.coverage);
  return reading;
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

// Calls `take` for each recording, in the job's order.
void feed_all(analysis::Analysis& analysis, const analysis::Kind& kind, const recording::Job& job,
              const analysis::Analysis::Setup& setup,
              const std::function<void(const Reading&)>& take) {
  const bool is_alone = job.members.size() == 1;
  const auto feed_part = [&](const recording::Job::Member& member) {
    std::unique_ptr<analysis::Analysis> part = kind.make();
    part->set_up(setup);
    Reading reading = feed(*part, kind, member, is_alone);
    reading.part = std::move(part);
    return reading;
  };
  ProgressLine progress(!is_alone);
  std::deque<std::future<Reading>> running;
  const size_t most_running = analysis.merges() ? recordings_at_once() : 0;
  for (size_t done = 0; done < job.members.size(); ++done) {
    while (running.size() < std::min(most_running, job.members.size() - done)) {
      running.push_back(
          std::async(std::launch::async, feed_part, std::cref(job.members[done + running.size()])));
    }
    if (running.empty()) {
      take(feed(analysis, kind, job.members[done], is_alone));
    } else {
      const Reading reading = running.front().get();
      running.pop_front();
      analysis.merge(*reading.part);
      take(reading);
    }
    progress.show(static_cast<double>(done) / static_cast<double>(job.members.size()));
  }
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

}  // namespace

Report find_in(const recording::Job& job, const analysis::Kind& kind, analysis::Analysis& analysis,
               const std::vector<std::string>& ignored, bool warns) {
  const std::set<std::string> recorded = ignored_when_recorded(job);
  std::vector<std::string> all_ignored = ignored;
  all_ignored.insert(all_ignored.end(), recorded.begin(), recorded.end());
  const analysis::Analysis::Setup setup{.ignored = analysis::IgnoredLines(all_ignored)};
  analysis.set_up(setup);
  Report report{.coverage = job.coverage(), .missing_ranks = job.missing_ranks, .notes = job.notes};
  if (!recorded.empty())
    report.notes.push_back(
        escaped(fmt::format("it was recorded with ignore={}", fmt::join(recorded, ","))));
  Coverage of_recordings;
  analysis::Extent extent;
  feed_all(analysis, kind, job, setup, [&](const Reading& reading) {
    of_recordings.add(reading.coverage);
    extent.add(reading.extent);
    add_gaps(reading.gaps, report.gaps);
    report.trimmed |= reading.trimmed;
  });
  if (warns) report_warnings(of_recordings.losses());
  report.coverage.add(of_recordings);
  if (!kind.is_account) {  // which needs no values
    add_gaps(report.gaps, report.coverage);
    extent.add_blind_spots_to(report.coverage);
    report.extent = extent.text(job.members.size());
  }
  analysis.finish();
  analysis.move_results_to(report);
  for (const recording::Job& earlier :
       kind.runs_rules ? job.troubled : std::vector<recording::Job>()) {
    const std::string run = earlier.members.front().path;
    for (Finding& finding : find_in(earlier, kind, *kind.make(), ignored, warns).findings) {
      finding.message =
          fmt::format("In an earlier run, that of {}: {}", quote(run), finding.message);
      finding.extra_json["earlier_run"] = run;
      report.findings.push_back(std::move(finding));
    }
  }
  std::ranges::stable_partition(report.findings, &Finding::certain);
  return report;
}

}  // namespace simple_trace::cli
