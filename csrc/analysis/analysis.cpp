#include "analysis/analysis.h"

#include <spdlog/fmt/fmt.h>

namespace simple_trace::analysis {

std::string Analysis::text(const Report& report, bool /*all*/) const {
  return report_text(report, kNothingFound);
}

Json Analysis::json(const Report& report, bool /*all*/) const {
  Json json{{"findings", Json::array()}};
  for (const Finding& finding : report.findings) json["findings"].push_back(finding_json(finding));
  add_blind_spots(json, report);
  return json;
}

void Analysis::add(const recording::ReadEvent& event) {
  using enum recording::ReadEvent::Kind;
  switch (event.kind) {
    case CallInto: return call_into(*event.call);
    case StepOut: return step_out(*event.call);
    case TrainingEvent: return note_training_event(*event.training_event);
    default: return cut_off(*event.call, event.kind == Unfinished);
  }
}

void Analysis::end_recording(const recording::Reader& reader) {
  recording_ended(reader);
  for (size_t i = findings_before_recording_; i < findings_.size(); ++i) {
    for (Finding::Mention& mention : findings_[i].calls) {
      if (mention.recording.empty()) mention.recording = reader.path();
    }
  }
  findings_before_recording_ = findings_.size();
}

void Analysis::merge(Analysis& part) {
  absorb(part);
  std::ranges::move(part.take_findings(), std::back_inserter(findings_));
  coverage_.add(part.coverage_);
}

void Analysis::found(Finding finding) {
  if (!finding.calls.empty()) {
    const Where& where = finding.calls.front().call.where;
    if (ignored().covers(where)) return;
    if (const std::string value = IgnoredLines::value_for(where); !value.empty())
      finding.add("to drop", (is_live() ? "ignore=" : "--ignore=") + value);
  }
  keep(std::move(finding));
}

void Analysis::note_findings_left_out(std::string_view rule) {
  coverage_.skip(rule, "it has more findings than are reported: mend these first");
}

void Analysis::move_results_to(Report& report) {
  std::ranges::move(take_findings(), std::back_inserter(report.findings));
  report.coverage.add(coverage_);
}

std::string_view missing_option(const Kind& kind, const Details& recorded) {
  Details needed = kind.needs.details;
  needed.where &= kind.without_where.empty();
  return kind.takes_any_recording ? "" : missing_option(needed, recorded);
}

std::string recorded_without(std::string_view option) {
  return fmt::format("the recording has no {}: record with SIMPLE_TRACE=check,output=run.trace",
                     option);
}

void skip_if_without_where(const Kind& kind, const Details& recorded, Coverage& coverage) {
  if (!recorded.where && !kind.without_where.empty())
    coverage.skip(kind.name, fmt::format("without locations {}", kind.without_where));
}

std::string_view missing_option(const Details& needed, const Details& recorded) {
  if (needed.stats.summary && !recorded.stats.summary) return "norms";
  if (needed.stats.hash && !recorded.stats.hash) return "hashes";
  if (needed.shapes && !recorded.shapes) return "shapes";
  if (needed.timing && !recorded.timing) return "timing";
  if (needed.where && !recorded.where) return "where";
  if (needed.memory && !recorded.memory) return "memory";
  return needed.training && !recorded.training ? "gradients and updates" : "";
}

}  // namespace simple_trace::analysis
