#include "analysis/analysis.h"

namespace simple_trace::analysis {

std::string Analysis::text(const Report& report, bool /*all*/) const {
  return report_text(report, report.trimmed ? "Nothing was found in the ops that keep has left."
                                            : "Nothing was found.");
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

std::string_view missing_option(const Kind& kind, const Details& recorded) {
  const Details& needed = kind.needs.details;
  if (needed.figures.summary && !recorded.figures.summary) return "norms";
  if (needed.figures.hash && !recorded.figures.hash) return "hashes";
  if (needed.shapes && !recorded.shapes) return "shapes";
  if (needed.timing && !recorded.timing) return "timing";
  return needed.where && !recorded.where && kind.without_where.empty() ? "where" : "";
}

}  // namespace simple_trace::analysis
