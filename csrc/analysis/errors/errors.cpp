#include "analysis/errors/errors.h"

#include <spdlog/fmt/fmt.h>

namespace simple_trace::analysis {
namespace {

constexpr size_t kErrorsKept = 3;
constexpr size_t kUnfinishedKept = 64;

}  // namespace

void Errors::end_call(const Call& call, bool failed) {
  Thread& thread = threads_[call.thread];
  --thread.open_calls;
  if (!failed) return thread.innermost.reset();  // if a nested op raised, this op caught the error
  const bool is_innermost = !thread.innermost || thread.innermost->raised != call.raised;
  if (is_innermost) thread.innermost = call;
  if (thread.open_calls > 0) return;
  Failure failure{*std::exchange(thread.innermost, {}), {}};
  if (!is_innermost) failure.outermost = call;
  if (call.raised) {
    ++times_raised_;
    raised_.push_front(std::move(failure));
    if (raised_.size() > kErrorsKept) raised_.pop_back();
  } else if (unfinished_.size() < kUnfinishedKept) {
    unfinished_.push_back(std::move(failure));
  }
}

void Errors::recording_ended(const recording::Reader& reader) {
  const bool synced = reader.details().sync;
  for (size_t i = 0; i < raised_.size(); ++i)
    add_finding(raised_[i], i == 0 ? "Raised" : "Raised earlier", synced);
  for (const Failure& failure : unfinished_) add_finding(failure, "Never returned", synced);
  raised_.clear();
  unfinished_.clear();
}

void Errors::add_finding(const Failure& failure, std::string_view heading, bool synced) {
  const Call& call = failure.innermost;
  Finding finding{.rule = call.raised ? "error" : "unfinished",
                  .title = call.raised ? "Error" : "Unfinished",
                  .message = fmt::format("{}: {}", heading, op_title(call, failure.outermost)),
                  .calls = {{call, /*returned=*/false}}};
  if (call.raised) finding.add("error", call.message());
  if (!synced && is_device_error(call.error)) finding.add("advice", kSyncAdvice);
  add_location(finding, call);
  add_inputs(finding, call);
  found(std::move(finding));
}

}  // namespace simple_trace::analysis
