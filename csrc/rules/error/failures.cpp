#include "rules/error/failures.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/text.h"
#include "event/gaps.h"
#include "report/report.h"

namespace simple_trace::analysis {
namespace {

constexpr size_t kRaisedKept = 16;
constexpr size_t kUnfinishedKept = 64;

}  // namespace

std::string_view Failure::start_of_error() const {
  constexpr size_t kLength = 200;
  return prefix(innermost.error, kLength);
}

std::vector<const Failure*> sources_of(const ExceptionEvent& exception,
                                       const std::deque<Failure>& raised) {
  const Where& raising = exception.raising.where;
  const auto is_there = [&](const Failure* failure) {
    const Site& site = *failure->innermost.where.site;
    return site.file == raising.site->file && site.line == raising.site->line;
  };
  const auto fits = [&](const Failure& failure) {
    const Call& call = failure.innermost;
    if (call.time_ns > exception.raising.time_ns) return false;
    std::string_view error = failure.start_of_error();
    // Older versions of torch put the type before the message of a Python kernel's exception.
    if (const std::string type = exception.type + ": "; error.starts_with(type))
      error.remove_prefix(type.size());
    if (!error.empty()) return exception.says(error);
    return call.thread.pid == exception.raising.thread.pid && !failure.went_on &&
           (is_there(&failure) ||
            (call.where.phase == Phase::Backward && raising.phase == Phase::Backward));
  };
  std::vector<const Failure*> sources;
  for (const Failure& failure : raised) {
    if (fits(failure)) sources.push_back(&failure);
  }
  // A handler may try again in smaller parts, and then raise the first error once more.
  if (std::ranges::any_of(sources, is_there)) std::erase_if(sources, std::not_fn(is_there));
  return sources;
}

const Failure* source_of(const ExceptionEvent& exception, const std::deque<Failure>& raised) {
  const std::vector<const Failure*> sources = sources_of(exception, raised);
  return sources.empty() ? nullptr : sources.front();
}

const Failure* raised_in_step(const Where& where, const std::deque<Failure>& raised) {
  const bool is_recent = !raised.empty() && raised.front().innermost.where.step == where.step;
  return is_recent ? &raised.front() : nullptr;
}

void Failure::describe(Finding& finding, bool synced) const {
  finding.calls.push_back({innermost, /*returned=*/false});
  if (!synced && is_device_error(innermost.error)) finding.add("advice", kSyncAdvice);
  add_location(finding, innermost);
  add_inputs(finding, innermost);
  if (!outermost) return;
  // The nested op may have got a copy of a parameter, as under autocast.
  for (const Value& argument : outermost->arguments) {
    if (argument.kind == Value::Kind::Tensor && !outermost->op->has(Fact::ByItem))
      finding.add_parameter(argument.tensor.parameter);
  }
}

void FailureLog::end(const Call& call, bool failed, DumpStore* dump_store) {
  Thread& thread = threads_[call.thread];
  --thread.open_calls;
  if (!failed) return thread.innermost.reset();  // if a nested op raised, this op caught the error
  const bool is_innermost = !thread.innermost || thread.innermost->raised != call.raised ||
                            thread.innermost->op->has(Fact::Asserts);
  if (is_innermost) thread.innermost = call;
  // The ops inside a kernel are not kept, so the kernel stands for them.
  if (dump_store != nullptr && (is_innermost || thread.handle.op == nullptr))
    thread.handle = dump_store->keep(call, {DumpStore::Reason::Kind::Failure});
  if (thread.open_calls > 0) return;
  Failure failure{.innermost = *std::exchange(thread.innermost, {}),
                  .handle = std::exchange(thread.handle, {})};
  if (!is_innermost) failure.outermost = call;
  if (call.raised) {
    ++times_raised;
    any_at_end_ = true;
    raised.push_front(std::move(failure));
    if (raised.size() > kRaisedKept) raised.pop_back();
  } else if (unfinished.size() < kUnfinishedKept) {
    unfinished.push_back(std::move(failure));
  }
}

void FailureLog::note_going_on(const Call& call) {
  if (call.op->has(Fact::Bookkeeping)) return;
  for (Failure& failure : raised) failure.went_on |= failure.innermost.thread == call.thread;
  any_at_end_ = !std::ranges::all_of(raised, &Failure::went_on);
}

}  // namespace simple_trace::analysis
