#include "page/page.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "analysis/nan/nan.h"
#include "analysis/nan/report.h"
#include "base/text.h"
#include "format/json.h"
#include "format/report.h"
#include "format/value_text.h"
#include "page/assets.h"

namespace simple_trace::page {
namespace {

using Json = nlohmann::ordered_json;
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

}  // namespace

// Findings in the order added, whose surroundings are read in one pass over each file.
class Page::Findings {
 public:
  struct Place {
    const std::filesystem::path* path;
    CallId call;
  };

  void add(std::string_view kind, std::string text, std::vector<Place> places) {
    if (++count_ <= kMaxFindings) all_.push_back({kind, std::move(text), std::move(places)});
  }

  [[nodiscard]] size_t left_out() const { return count_ - all_.size(); }

  [[nodiscard]] Json json() const {
    std::map<std::filesystem::path, std::vector<CallId>> wanted;
    for (const Finding& finding : all_) {
      for (const Place& place : finding.places) wanted[*place.path].push_back(place.call);
    }
    std::map<std::filesystem::path, std::deque<recording::Excerpt>> read;
    for (const auto& [path, calls] : wanted)
      std::ranges::move(recording::read_excerpts(path, calls), std::back_inserter(read[path]));
    Json json = Json::array();
    for (const Finding& finding : all_) {
      Json around = Json::array();
      for (const Place& place : finding.places) {
        auto& excerpts = read[*place.path];
        around.push_back({{"file", place.path->native()}, {"ops", ops_json(excerpts.front())}});
        excerpts.pop_front();
      }
      json.push_back(
          {{"kind", finding.kind}, {"text", finding.text}, {"around", std::move(around)}});
    }
    return json;
  }

 private:
  struct Finding {
    std::string_view kind;
    std::string text;
    std::vector<Place> places;
  };

  std::vector<Finding> all_;
  size_t count_ = 0;
};

void Page::begin_job(const recording::Job& job) {
  std::set<int> ranks;
  for (const recording::Job::Member& member : job.members) ranks.insert(member.rank);
  is_one_job_ =
      job.from_folder || (ranks.size() == job.members.size() && !ranks.contains(process::kNoRank));
  if (is_one_job_) groups_.emplace_back();
  for (const std::string& note : job.is_meant_whole() ? job.all_notes() : job.notes)
    job_notes_.push_back("Note: " + note + ".");
}

void Page::add_recording(recording::Reader& reader, const std::function<void()>& tick) {
  Run& run = runs_.emplace_back();
  (is_one_job_ ? groups_.back() : groups_.emplace_back()).push_back(&run);
  const bool has_norms = reader.details().figures.summary;
  while (const ReadEvent* event = reader.next()) {
    tick();
    const Call& call = *event->call;
    run.threads.insert(call.thread);
    run.summary.add(*event);
    if (has_norms) run.nan_searches.add(*event);
    if (!has_norms || event->kind != ReadEvent::Kind::StepOut) continue;
    if (call.depth > 0 || call.op->is(Op::kView | Op::kAllocation)) continue;
    if (call.where.phase == Phase::Backward) run.gradients.add(call);
    if (call.where.phase == Phase::Forward && !call.where.site->module.empty())
      run.activations.add(call);
  }
  run.nan_searches.finish();
  run.path = reader.path();
  run.details = reader.details();
  run.trimmed = reader.trimmed();
  run.warnings = reader.warnings();
  run.gaps = reader.gaps();
}

Json Page::Run::json() const {
  std::vector<std::string> notes = warnings;
  if (trimmed) notes.emplace_back("keep dropped the earlier ops.");
  if (!details.figures.summary)
    notes.emplace_back("Recorded without norms, so there are no plots and no search for NaN.");
  if (!details.where)
    notes.emplace_back("Recorded without where, so there are no modules or steps.");
  const std::vector<analysis::RunSummary::Row> rows = summary.rows();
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
          {"notes", notes},
          {"activations", activations.json(/*reversed=*/false)},
          {"gradients", gradients.json(/*reversed=*/true)},
          {"modules", rows.size()},
          {"times", std::move(times)}};
}

void Page::add_nan_findings(const Group& group, Findings& findings) {
  std::vector<const analysis::NanSearch*> searches;
  for (const Run* run : group) {
    for (const analysis::NanSearch& search : run->nan_searches.all()) searches.push_back(&search);
  }
  for (const analysis::Harm& finding : analysis::findings_across_ranks(searches)) {
    const Call& origin = finding.trail->origin->call;
    const Run* run = *std::ranges::find_if(
        group, [&](const Run* each) { return each->threads.contains(origin.thread); });
    findings.add("Origin", analysis::finding_text(finding, run->trimmed),
                 {{&run->path, CallId::of(origin)}});
  }
}

void Page::add_difference(Findings& findings) const {
  const auto& first = comparison_->comparison.first;
  // Ranks are meant to have different data.
  const bool are_ranks = groups_.size() == 1;
  if (!first || (are_ranks && first->kind != analysis::diff::Difference::Kind::Collective)) return;
  findings.add("Difference", comparison_->text(),
               {{&comparison_->paths.front(), first->a}, {&comparison_->paths.back(), first->b}});
}

std::string Page::html() const {
  Findings findings;
  Json runs = Json::array();
  for (const Run& run : runs_) {
    if (runs.size() < kMaxRecordingsShown) runs.push_back(run.json());
    for (const auto& error : run.summary.latest_errors)
      findings.add("Error", error.text("Raised", run.details.sync),
                   {{&run.path, CallId::of(error.innermost)}});
    for (const auto& open : run.summary.unfinished)
      findings.add("Unfinished", open.text("Never returned"),
                   {{&run.path, CallId::of(open.innermost)}});
  }
  for (const Group& group : groups_) add_nan_findings(group, findings);
  if (comparison_) add_difference(findings);
  Json gaps = job_notes_;
  for (const Run& run : runs_) {
    for (const GapCount& gap : run.gaps)
      gaps.push_back(fmt::format("In {}, {}.", run.path.native(), gap_text(gap)));
  }
  const bool agree = comparison_ && !comparison_->comparison.first;
  const Json data{{"findings", findings.json()},
                  {"findings_left_out", findings.left_out()},
                  {"gaps", std::move(gaps)},
                  {"agreement", agree ? Json(comparison_->text()) : Json()},
                  {"runs_left_out", runs_.size() - runs.size()},
                  {"runs", std::move(runs)}};
  return fmt::format(fmt::runtime(kHtml), fmt::arg("style", kStyle), fmt::arg("script", kScript),
                     fmt::arg("data", script_text(data)));
}

}  // namespace simple_trace::page
