#include "page/page.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "check_job.h"
#include "page/page.css.h"
#include "page/page.html.h"
#include "page/page.js.h"
#include "page/plots.h"
#include "report/json.h"
#include "report/report.h"
#include "report/value_text.h"
#include "summary/failed_ops.h"
#include "summary/summary.h"

namespace simple_trace::page {
namespace {

using recording::ReadEvent;

constexpr size_t kMaxFindings = 12;
constexpr size_t kMaxRecordingsShown = 32;
constexpr size_t kMaxTimeRows = 25;
constexpr size_t kMaxValuesLength = 300;

Json ops_json(const recording::Excerpt& excerpt) {
  Json ops = Json::array();
  for (const WholeCall& whole : excerpt.around) {
    const Call& call = whole.call;
    const Site& site = *call.where.site;
    const std::string outcome = call.raised      ? "raised: " + std::string(call.message())
                                : whole.returned ? values_text(call.results)
                                                 : "never returned";
    ops.push_back({{"index", call.index},
                   {"depth", call.depth},
                   {"op", call.op->name.text()},
                   {"module", site.module.text()},
                   {"line", source_line(site.file, site.line)},
                   {"inputs", prefix(values_text(call.arguments), kMaxValuesLength)},
                   {"results", prefix(outcome, kMaxValuesLength)},
                   {"found", call.index == excerpt.whole.call.index}});
  }
  return ops;
}

// With every "<" escaped, nothing in it can end its script element.
std::string script_text(const Json& json) {
  std::string safe;
  for (const char letter : json_text(json))
    safe += letter == '<' ? std::string_view("\\u003c") : std::string_view(&letter, 1);
  return safe;
}

// The ops around the findings' calls are read in one pass over each recording.
Json findings_json(std::span<const Finding> findings) {
  std::map<std::filesystem::path, std::vector<CallId>> wanted;
  for (const Finding& finding : findings) {
    for (const Finding::Mention& mention : finding.calls) {
      if (!mention.recording.empty()) wanted[mention.recording].push_back(CallId::of(mention.call));
    }
  }
  std::map<std::filesystem::path, std::deque<recording::Excerpt>> read;
  for (const auto& [path, calls] : wanted)
    std::ranges::move(recording::find_excerpts(path, calls), std::back_inserter(read[path]));
  Json json = Json::array();
  for (const Finding& finding : findings) {
    Json around = Json::array();
    for (const Finding::Mention& mention : finding.calls) {
      if (mention.recording.empty()) continue;
      auto& excerpts = read[mention.recording];
      // `keep` may have dropped the call that an error goes back to.
      if (!excerpts.front().around.empty())
        around.push_back(
            {{"file", mention.recording.native()}, {"ops", ops_json(excerpts.front())}});
      excerpts.pop_front();
    }
    json.push_back({{"kind", finding.title},
                    {"certain", finding.certain},
                    {"text", finding_text(finding)},
                    {"around", std::move(around)}});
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
    if (!is_shown) return;
    plots_.emplace(run);
    subscribe(run.events.read, &SectionReader::add);
  }

 private:
  void add(const ReadEvent& event) {
    if (event.kind != ReadEvent::Kind::TrainingEvent) summary_.add(event);
  }

  void finish() {
    const model::Process& process = run_.process;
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
  Report report = cli::check_job(job, rules::kCheck, {.watch = watch});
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

std::string Page::html() {
  const std::vector<Finding> findings = take_findings();
  const size_t findings_shown = std::min(findings.size(), kMaxFindings);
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
  const Json data{{"findings", findings_json(std::span(findings).first(findings_shown))},
                  {"findings_left_out", findings.size() - findings_shown},
                  {"other_failures", findings_json(take_other_failures(findings))},
                  {"incomplete", incomplete ? Json(*incomplete) : Json()},
                  {"all_clear", incomplete ? kRestShowsNoFault : kNothingFound},
                  {"coverage", std::move(notes)},
                  {"notes", job_notes_},
                  {"agreement", agree ? Json(finding_text(comparison_->finding())) : Json()},
                  {"distances", std::move(distances)},
                  {"runs_left_out", sections_.size() - runs.size()},
                  {"runs", std::move(runs)}};
  return fmt::format(fmt::runtime(kPageHtml), fmt::arg("style", kPageStyle),
                     fmt::arg("script", kPageScript), fmt::arg("data", script_text(data)));
}

}  // namespace simple_trace::page
