#include "model/failures.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "event/gaps.h"
#include "report/report.h"

namespace simple_trace::model {
namespace {

constexpr size_t kRaisedKept = 16;
constexpr size_t kUnfinishedKept = 64;

}  // namespace

std::string_view Failure::start_of_error() const {
  constexpr size_t kLength = 200;
  return prefix(innermost.error, kLength);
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

}  // namespace simple_trace::model
