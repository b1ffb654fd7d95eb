#include "findings.h"

#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include "base/text.h"
#include "format/value_text.h"
#include "progress.h"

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
  if (!reader.details().where && !kind.without_where.empty())
    report(fmt::format("warning: without 'where', {}", kind.without_where));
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
  analysis.set_up({.ignored = analysis::IgnoredLines(all_ignored)});
  Report report{.missing_ranks = job.missing_ranks,
                .lacks_ranks = job.is_meant_whole() && !job.missing_ranks.empty(),
                .notes = job.all_notes()};
  if (!recorded.empty())
    report.notes.push_back(
        escaped(fmt::format("it was recorded with ignore={}", fmt::join(recorded, ","))));
  for (const recording::Job::Member& member : job.members) {
    recording::Reader reader(member.path, analysis::reading_options());
    if (!reader.start_ns() && member.is_helper) continue;
    check_details(kind, reader);
    Progress progress(reader);
    progress.warns = warns;
    progress.warns_of_gaps = false;
    reader.want_values(analysis.begin_recording(reader, member.fate));
    while (const recording::ReadEvent* event = reader.next()) {
      analysis.add(*event);
      progress.tick();
    }
    analysis.end_recording(reader);
    std::ranges::copy(reader.gaps(), std::back_inserter(report.gaps));
    report.trimmed |= reader.trimmed();
    report.is_damaged |= !reader.warnings().empty();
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
