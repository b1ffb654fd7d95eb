#include <deque>
#include <memory>

#include "analysis/nan/nan.h"
#include "analysis/nan/report.h"
#include "base/text.h"
#include "commands.h"
#include "progress.h"

namespace simple_trace::cli {
namespace {

struct NanArguments {
  std::vector<std::string> paths;
  bool all = false;
  bool json = false;
};

// Returns whether `keep` has trimmed the recording.
bool search_recording(const std::filesystem::path& path, analysis::ProcessSearches& search,
                      std::vector<GapCount>& gaps, bool may_be_empty) {
  recording::Reader reader(path);
  if (!reader.start_ns() && may_be_empty) return false;
  if (!reader.details().figures.summary) {
    throw std::runtime_error(quote(path.native()) +
                             " holds no values: record with SIMPLE_TRACE=norms,output=run.trace");
  }
  if (!reader.details().where)
    report("warning: without 'where', a NaN that only reaches the loss is missed");
  Progress progress(reader);
  progress.warns_of_gaps = false;
  while (const recording::ReadEvent* event = reader.next()) {
    search.add(*event);
    progress.tick();
  }
  search.finish();
  std::ranges::copy(reader.gaps(), std::back_inserter(gaps));
  return reader.trimmed();
}

Status find_nan(const NanArguments& arguments) {
  const auto job = recording::Job::at(arguments.paths);
  std::deque<analysis::ProcessSearches> searches;
  std::vector<const analysis::NanSearch*> processes;
  std::vector<const analysis::NanSearch::OriginSite*> harmless;
  std::vector<GapCount> gaps;
  bool trimmed = false;
  for (const recording::Job::Member& member : job.members) {
    trimmed |= search_recording(member.path, searches.emplace_back(), gaps, member.is_helper);
    for (const analysis::NanSearch& search : searches.back().all()) {
      processes.push_back(&search);
      std::ranges::copy(search.harmless(), std::back_inserter(harmless));
    }
  }
  const std::vector<analysis::Harm> findings = analysis::findings_across_ranks(processes);
  const analysis::NanReport report{findings,
                                   harmless,
                                   arguments.all,
                                   trimmed,
                                   gaps,
                                   job.missing_ranks,
                                   job.is_meant_whole() && !job.missing_ranks.empty(),
                                   job.all_notes()};
  std::cout << (arguments.json ? report_json(report) : report_text(report));
  return findings.empty() ? Status::NothingFound : Status::Finding;
}

}  // namespace

Action declare_nan(CLI::App& command) {
  auto arguments = std::make_shared<NanArguments>();
  command
      .add_option("FILE", arguments->paths,
                  "a recording with norms, one for each rank, or a folder")
      ->required();
  command.add_flag("--all", arguments->all, "also list the origins that were judged harmless");
  command.add_flag("--json", arguments->json, "print JSON");
  return [arguments] { return find_nan(*arguments); };
}

}  // namespace simple_trace::cli
