#include "analysis/live.h"

#include <algorithm>
#include <utility>

#include "analysis/nan/report.h"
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

void NanWatch::add(const Call& call, bool begins) {
  std::unique_lock lock(mutex_);
  if (queue_.empty() && !any_late(call, [](const LateFigures& /*late*/) { return true; })) {
    begins ? search_.call_into(call) : search_.step_out(call);
  } else {
    queue_.push_back({call, begins});
    drain(values::Wait::InOp);
  }
  tell(std::move(lock));
}

void NanWatch::drain(values::Wait how) {
  const size_t most_queued = how == values::Wait::InOp ? kMostQueued : 0;
  for (; !queue_.empty(); queue_.pop_front()) {
    Queued& next = queue_.front();
    if (queue_.size() <= most_queued &&
        any_late(next.call, [](const LateFigures& late) { return !late.ready(); })) {
      return;
    }
    wait_for_figures(next.call.arguments, how);
    wait_for_figures(next.call.results, how);
    next.begins ? search_.call_into(next.call) : search_.step_out(next.call);
  }
}

void NanWatch::flush() {
  std::unique_lock lock(mutex_);
  drain(values::Wait::AtEnd);
  search_.finish();
  tell(std::move(lock));
  if (const auto unraised = take_error()) report(*unraised);
}

void NanWatch::tell(std::unique_lock<std::mutex> lock) {
  const size_t found = std::min(search_.findings().size(), kMostReports);
  if (told_ == found) [[likely]]
    return;
  std::vector<std::string> reports;
  for (; told_ < found; ++told_) {
    std::string text = finding_text(search_.findings()[told_]);
    if (recording_) text += "\n" + set_recording_aside();
    if (raises_ && !has_error_.exchange(true)) {
      error_ = std::move(text);
    } else {
      reports.push_back(std::move(text));
    }
  }
  lock.unlock();
  for (const std::string& text : reports) report(text);
}

std::optional<std::string> NanWatch::take_error() {
  if (!has_error_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return has_error_.exchange(false) ? std::optional(std::move(error_)) : std::nullopt;
}

std::optional<Harm> NanWatch::take_first_finding() {
  const std::lock_guard lock(mutex_);
  drain(values::Wait::AtEnd);
  search_.finish();
  told_ = std::min(search_.findings().size(), kMostReports);
  has_error_ = false;
  return told_ > 0 ? std::optional(search_.findings().front()) : std::nullopt;
}

std::string NanWatch::set_recording_aside() {
  std::string saved;
  try {
    const std::lock_guard lock(process::mutex());
    saved = std::exchange(recording_, {})->save_copy();
  } catch (const std::exception& failure) {
    saved = std::string("no copy of the recording: ") + failure.what();
  }
  std::string field = report_field("saved", saved);
  field.pop_back();
  return field;
}

}  // namespace simple_trace::analysis
