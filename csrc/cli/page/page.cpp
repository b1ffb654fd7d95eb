#include "page/page.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "findings.h"
#include "page/assets.h"
#include "report/json.h"
#include "report/report.h"
#include "report/value_text.h"
#include "session/consumers.h"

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
  std::map<std::string_view, std::string> missing;
  if (!details.stats.summary) missing["norms"] = "are no plots";
  if (details.stats.summary && !details.training)
    missing["gradients and updates"] = "are no plots of those";
  if (!details.where) missing["where"] = "are no modules or steps";
  for (const analysis::Kind* kind : analysis_kinds()) {
    const std::string_view option = missing_option(*kind, details);
    // The findings already say that `leak` could not be checked.
    if (option.empty() || kind->is_account) continue;
    std::string& text = missing[option];
    text += fmt::format("{} no {}", text.empty() ? "is" : " and", kind->title);
  }
  std::vector<std::string> notes;
  notes.reserve(missing.size());
  for (const auto& [option, text] : missing)
    notes.push_back(fmt::format("Recorded without {}, so there {}.", option, text));
  return notes;
}

}  // namespace

void Page::add_findings_of(const recording::Job& job) {
  ++jobs_;
  const Details details = recording::Reader(job.members.front().path).details();
  for (const analysis::Kind* kind : analysis_kinds()) {
    if (kind->is_rule || kind->is_account || !missing_option(*kind, details).empty()) continue;
    Report report = cli::find_in(job, *kind, *kind->make(), {}, /*warns=*/false);
    std::ranges::move(report.findings, std::back_inserter(findings_));
    coverage_.add(report.coverage);
    if (kind->runs_rules) extents_.push_back(std::move(report.extent));
  }
}

void Page::begin_job(const recording::Job& job) {
  std::set<int> ranks;
  for (const recording::Job::Member& member : job.members) ranks.insert(member.rank);
  if (job.from_folder ||
      (ranks.size() == job.members.size() && !ranks.contains(process::kNoRank))) {
    recording::Job whole = job;
    whole.add_workers();
    add_findings_of(whole);
  } else {
    for (const recording::Job::Member& member : job.members) {
      recording::Job alone{.members = {member}, .of_files = job.of_files};
      alone.add_workers();
      add_findings_of(alone);
    }
  }
  for (const std::string& note : job.notes) job_notes_.push_back("Note: " + note + ".");
}

void Page::add_recording(recording::Reader& reader, const std::function<void()>& tick) {
  Run& run = runs_.emplace_back();
  Plots plots(reader);
  const bool is_shown = runs_.size() <= kMaxRecordingsShown;
  while (const ReadEvent* event = reader.next()) {
    tick();
    if (is_shown) plots.add(*event);
    if (event->kind == ReadEvent::Kind::TrainingEvent) continue;
    run.summary.add(*event);
    failed_ops_.add(*event);
  }
  run.plots = plots.json();
  failed_ops_.end_recording(reader);
  run.path = reader.path();
  run.details = reader.details();
}

Json Page::Run::json() const {
  const std::vector<RunSummary::Row> rows = summary.rows();
  Json times = Json::array();
  for (const auto& row :
       std::span(rows).first(details.timing ? std::min(rows.size(), kMaxTimeRows) : 0)) {
    times.push_back({{"module", row.name.text()},
                     {"calls", row.calls},
                     {"self_ns", row.self_ns},
                     {"total_ns", row.total_ns}});
  }
  return {{"file", path.native()},
          {"ops", summary.calls},
          {"steps", summary.steps ? Json(*summary.steps) : Json()},
          {"notes", notes_on_missing(details)},
          {"plots", plots},
          {"modules", rows.size()},
          {"times", std::move(times)}};
}

std::vector<Finding> Page::take_findings() {
  std::vector<Finding> findings = std::move(findings_);
  if (const auto* first = comparison_ && comparison_->comparison.first
                              ? &*comparison_->comparison.first
                              : nullptr) {
    // Ranks are meant to have different data, and the rule "collective" has compared the rest.
    const bool says_more =
        first->kind == diff::Difference::Kind::Collective && !runs_.front().details.exceptions;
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
  std::vector<Finding> others = failed_ops_.take_findings();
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
  for (const Run& run : runs_) {
    if (runs.size() < kMaxRecordingsShown) runs.push_back(run.json());
  }
  Json notes = extents_;
  for (const std::string& line : unchecked_lines(coverage_)) notes.push_back(line);
  const std::optional<std::string> incomplete = coverage_.incomplete();
  const bool agree = comparison_ && !comparison_->comparison.first;
  Json distances;
  if (comparison_ && jobs_ > 1 && comparison_->comparison.evidence >= diff::Evidence::Sketches)
    distances = {{"rtol", comparison_->comparison.rtol}, {"modules", comparison_->modules_json()}};
  const Json data{{"findings", findings_json(std::span(findings).first(findings_shown))},
                  {"findings_left_out", findings.size() - findings_shown},
                  {"other_failures", findings_json(take_other_failures(findings))},
                  {"incomplete", incomplete ? Json(*incomplete) : Json()},
                  {"all_clear", incomplete ? kRestShowsNoFault : kNothingFound},
                  {"coverage", std::move(notes)},
                  {"notes", job_notes_},
                  {"agreement", agree ? Json(finding_text(comparison_->finding())) : Json()},
                  {"distances", std::move(distances)},
                  {"runs_left_out", runs_.size() - runs.size()},
                  {"runs", std::move(runs)}};
  return fmt::format(fmt::runtime(kHtml), fmt::arg("style", kStyle), fmt::arg("script", kScript),
                     fmt::arg("data", script_text(data)));
}

}  // namespace simple_trace::page
