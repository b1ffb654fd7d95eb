#include "page/page.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "job/check_job.h"
#include "page/elements.js.h"
#include "page/page.css.h"
#include "page/page.html.h"
#include "page/page.js.h"
#include "page/plots.h"
#include "page/plots.js.h"
#include "page/trace.js.h"
#include "page/trace_rows.h"
#include "page/viewer.js.h"
#include "report/json.h"
#include "report/report.h"
#include "summary/failed_ops.h"
#include "summary/summary.h"

namespace simple_trace::page {
namespace {

using recording::ReadEvent;

constexpr size_t kMaxFindings = 12;
constexpr size_t kMaxRecordingsShown = 32;
constexpr size_t kMaxTimeRows = 25;

// With every "<" escaped, nothing in it can end its script element.
std::string script_text(const Json& json) {
  std::string safe;
  for (const char letter : json_text(json))
    safe += letter == '<' ? std::string_view("\\u003c") : std::string_view(&letter, 1);
  return safe;
}

Json findings_json(std::span<const Finding> findings) {
  Json json = Json::array();
  for (const Finding& finding : findings) {
    Json calls = Json::array();
    for (const auto& [call, returned, recording] : finding.calls) {
      calls.push_back({{"file", recording.native()},
                       {"thread", thread_key(call.thread)},
                       {"index", call.index},
                       {"op", call.op->name.text()}});
    }
    json.push_back({{"kind", finding.title},
                    {"certain", finding.certain},
                    {"is_difference", finding.rule == "difference"},
                    {"text", finding_text(finding)},
                    {"calls", std::move(calls)}});
  }
  return json;
}

// For each option that a recording lacks, what the page must do without.
std::vector<std::string> notes_on_missing(const Details& details) {
  std::vector<std::string> notes;
  if (details.stats.summary && !details.training)
    notes.emplace_back("Recorded without gradients and updates, so there are no plots of those.");
  if (!details.stats.summary)
    notes.emplace_back("Recorded without norms, so there are no plots and no search for NaN.");
  if (!details.where)
    notes.emplace_back("Recorded without where, so there are no modules or steps.");
  return notes;
}

}  // namespace

// Fills a section while the rules read its recording.
class Page::SectionReader : public model::Subscriber {
 public:
  SectionReader(model::Run& run, Section& section, bool is_shown) : run_(run), section_(section) {
    subscribe(run.events.recording_ended, &SectionReader::finish);
    if (is_shown) plots_.emplace(run);
    subscribe(run.events.read, &SectionReader::add);
  }

 private:
  void add(const ReadEvent& event) {
    if (event.kind != ReadEvent::Kind::TrainingEvent) summary_.add(event);
  }

  void finish() {
    const model::Process& process = run_.process;
    section_.path = process.path;
    section_.calls = summary_.calls;
    section_.has_process_groups = process.details.exceptions;
    section_.failed_ops = failed_ops(process.failures, process.details.sync);
    for (Finding& finding : section_.failed_ops) finding.calls.front().recording = process.path;
    if (!plots_) return;
    const std::vector<RunSummary::Row> rows = summary_.rows();
    Json times = Json::array();
    for (const auto& row :
         std::span(rows).first(process.details.timing ? std::min(rows.size(), kMaxTimeRows) : 0)) {
      times.push_back({{"module", row.name.text()},
                       {"calls", row.calls},
                       {"self_ns", row.self_ns},
                       {"total_ns", row.total_ns}});
    }
    section_.json = {{"file", process.path.native()},
                     {"ops", summary_.calls},
                     {"steps", summary_.steps ? Json(*summary_.steps) : Json()},
                     {"notes", notes_on_missing(process.details)},
                     {"plots", plots_->json()},
                     {"modules", rows.size()},
                     {"times", std::move(times)}};
  }

  model::Run& run_;
  Section& section_;
  RunSummary summary_{RunSummary::By::Module};
  std::optional<Plots> plots_;
};

void Page::add_related(recording::Job job) {
  ++jobs_;
  std::map<std::filesystem::path, size_t> places;
  for (const std::filesystem::path& path : job.paths()) {
    if (places.try_emplace(path, sections_.size()).second) sections_.emplace_back();
  }
  const auto watch = [&](model::Run& run) -> std::shared_ptr<void> {
    const auto place = places.find(run.process.path);
    if (place == places.end()) return nullptr;
    return std::make_shared<SectionReader>(run, sections_[place->second],
                                           place->second < kMaxRecordingsShown);
  };
  job.add_workers();
  Report report = check_job(job, rules::kCheck, {.is_quiet = is_quiet_, .watch = watch});
  std::ranges::move(report.findings, std::back_inserter(findings_));
  coverage_.add(report.coverage);
  extents_.push_back(std::move(report.extent));
}

void Page::add_job(const recording::Job& job) {
  std::set<int> ranks;
  for (const recording::Job::Member& member : job.members) ranks.insert(member.rank);
  if (job.from_folder ||
      (ranks.size() == job.members.size() && !ranks.contains(process::kNoRank))) {
    add_related(job);
  } else {
    for (const recording::Job::Member& member : job.members)
      add_related({.members = {member}, .of_files = job.of_files});
  }
  for (const std::string& note : job.notes) job_notes_.push_back("Note: " + note + ".");
}

std::vector<Finding> Page::take_findings() {
  std::vector<Finding> findings = std::move(findings_);
  if (const auto* first = comparison_ && comparison_->comparison.first
                              ? &*comparison_->comparison.first
                              : nullptr) {
    // Ranks are meant to have different data, and the rule "collective" has compared the rest.
    const bool says_more =
        first->kind == diff::Difference::Kind::Collective && !sections_.front().has_process_groups;
    if (jobs_ > 1 || says_more) findings.push_back(comparison_->finding());
  }
  std::ranges::stable_partition(findings, &Finding::certain);
  if (findings.size() > kMaxFindings) {
    std::ranges::stable_partition(findings, [](const Finding& finding) {
      return finding.certain && finding.grade != Finding::Grade::OnlyRead;
    });
  }
  return findings;
}

std::vector<Finding> Page::take_other_failures(std::span<const Finding> findings) {
  std::vector<Finding> others;
  for (Section& section : sections_)
    std::ranges::move(section.failed_ops, std::back_inserter(others));
  std::erase_if(others, [&](const Finding& failed) {
    return std::ranges::any_of(findings, [&](const Finding& finding) {
      return !finding.calls.empty() &&
             CallId::of(finding.calls[0].call) == CallId::of(failed.calls[0].call);
    });
  });
  others.resize(std::min(others.size(), kMaxFindings));
  return others;
}

// The recordings that are shown, and those that a finding points into, share the room.
Json Page::traces_json(std::span<const Finding> findings, std::span<const Finding> failures) const {
  std::map<std::filesystem::path, std::vector<CallId>> marked;
  for (const auto some : {findings, failures}) {
    for (const Finding& finding : some) {
      for (const Finding::Mention& mention : finding.calls)
        marked[mention.recording].push_back(CallId::of(mention.call));
    }
  }
  std::vector<const Section*> shown;
  for (const Section& section : sections_) {
    if (!section.json.is_null() || marked.contains(section.path)) shown.push_back(&section);
  }
  Json traces = Json::array();
  for (const Section* section : shown) {
    Json& trace = traces.emplace_back(trace_json(
        section->path, section->calls, marked[section->path], most_calls_ / shown.size()));
    trace["file"] = section->path.native();
  }
  return traces;
}

std::string Page::html() {
  std::vector<Finding> findings = take_findings();
  const std::vector<Finding> failures = take_other_failures(findings);
  const size_t findings_left_out = findings.size() - std::min(findings.size(), kMaxFindings);
  findings.resize(findings.size() - findings_left_out);
  Json traces = traces_json(findings, failures);
  Json runs = Json::array();
  for (Section& section : sections_) {
    if (!section.json.is_null()) runs.push_back(std::move(section.json));
  }
  Json notes = extents_;
  for (const std::string& line : unchecked_lines(coverage_)) notes.push_back(line);
  const std::optional<std::string> incomplete = coverage_.incomplete();
  const bool agree = comparison_ && !comparison_->comparison.first;
  Json distances;
  if (comparison_ && jobs_ > 1 && comparison_->comparison.evidence >= diff::Evidence::Sketches)
    distances = {{"rtol", comparison_->comparison.tolerance.rtol},
                 {"modules", comparison_->modules_json()}};
  const Json data{{"findings", findings_json(findings)},
                  {"findings_left_out", findings_left_out},
                  {"other_failures", findings_json(failures)},
                  {"incomplete", incomplete ? Json(*incomplete) : Json()},
                  {"all_clear", incomplete ? kRestShowsNoFault : kNothingFound},
                  {"coverage", std::move(notes)},
                  {"notes", job_notes_},
                  {"agreement", agree ? Json(finding_text(comparison_->finding())) : Json()},
                  {"distances", std::move(distances)},
                  {"runs_left_out", sections_.size() - runs.size()},
                  {"runs", std::move(runs)},
                  {"traces", std::move(traces)}};
  const std::string script =
      std::string(kElementsScript) + kPlotsScript + kTraceScript + kViewerScript + kPageScript;
  return fmt::format(fmt::runtime(kPageHtml), fmt::arg("style", kPageStyle),
                     fmt::arg("script", script), fmt::arg("data", script_text(data)));
}

}  // namespace simple_trace::page
