#include <deque>
#include <memory>

#include "analysis/nan_ranks.h"
#include "analysis/nan_report.h"
#include "commands.h"
#include "progress.h"
#include "trace/spelling.h"

namespace simple_trace::cli {
namespace {

struct NanArguments {
  std::vector<std::string> paths;
  bool all = false;
  bool json = false;
};

// Returns whether `keep` has trimmed the recording.
bool search_recording(const std::string& path, analysis::NanSearch& search,
                      std::vector<GapCount>& gaps) {
  recording::Reader reader(path);
  if (!reader.details().figures.summary) {
    throw std::runtime_error(quote(path) +
                             " holds no values: record with SIMPLE_TRACE=norms,output=run.trace");
  }
  if (!reader.details().where)
    report("warning: without 'where', a NaN that only reaches the loss is missed");
  Progress progress(reader);
  progress.warns_of_gaps = false;
  while (const recording::ReadEvent* event = reader.next()) {
    if (event->kind == recording::ReadEvent::Kind::CallInto) search.call_into(*event->call);
    if (event->kind == recording::ReadEvent::Kind::StepOut) search.step_out(*event->call);
    progress.tick();
  }
  search.finish();
  std::ranges::copy(reader.gaps(), std::back_inserter(gaps));
  return reader.trimmed();
}

Status find_nan(const NanArguments& arguments) {
  std::deque<analysis::NanSearch> searches;
  std::vector<const analysis::NanSearch*> processes;
  std::vector<const analysis::NanSearch::Place*> harmless;
  std::vector<GapCount> gaps;
  bool trimmed = false;
  for (const std::string& path : arguments.paths) {
    trimmed |= search_recording(path, searches.emplace_back(), gaps);
    processes.push_back(&searches.back());
    std::ranges::copy(searches.back().harmless(), std::back_inserter(harmless));
  }
  const std::vector<analysis::Finding> findings = analysis::findings_across_ranks(processes);
  const analysis::NanReport report{findings, harmless, arguments.all, trimmed, gaps};
  std::cout << (arguments.json ? report_json(report) : report_text(report));
  return findings.empty() ? Status::NothingFound : Status::Finding;
}

}  // namespace

Action declare_nan(CLI::App& command) {
  auto arguments = std::make_shared<NanArguments>();
  command.add_option("FILE", arguments->paths, "a recording with norms, or one for each rank")
      ->required();
  command.add_flag("--all", arguments->all, "also list the origins that were judged harmless");
  command.add_flag("--json", arguments->json, "print JSON");
  return [arguments] { return find_nan(*arguments); };
}

}  // namespace simple_trace::cli
