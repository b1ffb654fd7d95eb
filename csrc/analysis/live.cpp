#include "analysis/live.h"

#include <algorithm>
#include <utility>

#include "base/messages.h"
#include "format/report.h"

namespace simple_trace::analysis {
namespace {

constexpr size_t kMostQueued = 8192;
constexpr size_t kMostReports = 5;

bool any_late(const Call& call, bool (*test)(const LateFigures&)) {
  const auto matches = [test](const Value& value) {
    return value.kind == Value::Kind::Tensor && value.tensor.late && test(*value.tensor.late);
  };
  return std::ranges::any_of(call.arguments, matches) || std::ranges::any_of(call.results, matches);
}

void wait_for_figures(Values& values, values::Wait how) {
  for (Value& value : values) {
    if (const auto late = std::exchange(value.tensor.late, {}))
      value.tensor.figures = late->wait(how);
  }
}

}  // namespace

LiveAnalysis::LiveAnalysis(std::unique_ptr<Analysis> analysis, bool raises,
                           std::weak_ptr<files::Claim> recording)
    : analysis_(std::move(analysis)), raises_(raises), recording_(std::move(recording)) {
  analysis_->is_live_ = true;
}

void LiveAnalysis::add(const Call& call, bool begins) {
  std::unique_lock lock(mutex_);
  if (queue_.empty() && !any_late(call, [](const LateFigures& /*late*/) { return true; })) {
    begins ? analysis_->call_into(call) : analysis_->step_out(call);
  } else {
    queue_.push_back({call, begins});
    drain(values::Wait::InOp);
  }
  report_findings(std::move(lock));
}

void LiveAnalysis::drain(values::Wait how) {
  const size_t most_queued = how == values::Wait::InOp ? kMostQueued : 0;
  for (; !queue_.empty(); queue_.pop_front()) {
    Queued& next = queue_.front();
    if (queue_.size() <= most_queued &&
        any_late(next.call, [](const LateFigures& late) { return !late.ready(); })) {
      return;
    }
    wait_for_figures(next.call.arguments, how);
    wait_for_figures(next.call.results, how);
    next.begins ? analysis_->call_into(next.call) : analysis_->step_out(next.call);
  }
}

void LiveAnalysis::flush() {
  std::unique_lock lock(mutex_);
  drain(values::Wait::AtEnd);
  analysis_->finish();
  report_findings(std::move(lock));
  if (const auto unraised = take_error()) report(*unraised);
}

std::vector<Finding> LiveAnalysis::findings_to_report() {
  std::vector<Finding> findings = analysis_->take_findings();
  if (!first_ && !findings.empty()) first_ = findings.front();
  findings.resize(std::min(findings.size(), kMostReports - reported_));
  reported_ += findings.size();
  return findings;
}

void LiveAnalysis::report_findings(std::unique_lock<std::mutex> lock) {
  if (!analysis_->has_findings()) [[likely]]
    return;
  std::vector<std::string> reports;
  for (Finding& finding : findings_to_report()) {
    save_recording(finding);
    std::string text = finding_text(finding);
    text.pop_back();
    if (raises_ && finding.certain && !has_error_.exchange(true)) {
      error_ = std::move(text);
    } else {
      reports.push_back(std::move(text));
    }
  }
  lock.unlock();
  for (const std::string& text : reports) report(text);
}

std::optional<std::string> LiveAnalysis::take_error() {
  if (!has_error_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return has_error_.exchange(false) ? std::optional(std::move(error_)) : std::nullopt;
}

std::optional<Finding> LiveAnalysis::take_first_finding() {
  const std::lock_guard lock(mutex_);
  drain(values::Wait::AtEnd);
  analysis_->finish();
  findings_to_report();
  has_error_ = false;
  return first_;
}

void LiveAnalysis::save_recording(Finding& finding) {
  try {
    const std::lock_guard lock(process::mutex());
    if (const auto claim = std::exchange(recording_, {}).lock())
      finding.add("saved", claim->save_copy().native());
  } catch (const std::exception& failure) {
    finding.add("saved", std::string("no copy of the recording: ") + failure.what());
  }
}

}  // namespace simple_trace::analysis
