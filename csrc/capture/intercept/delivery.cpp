#include "capture/intercept/delivery.h"

#include "capture/collectors/collectors.h"

namespace simple_trace::capture {

void hold_written(RunningCall& running, CallValues& arguments) {
  using Held = c10::MaybeOwned<c10::IValue>;
  const c10::ArrayRef<c10::IValue> values = arguments.boxed();
  for (const size_t i : running.serving.schema->written) {
    if (i >= values.size()) break;
    running.written.emplace_back(i, arguments.outlive_call()
                                        ? Held::borrowed(values[i])
                                        : Held::owned(std::in_place, values[i]));
  }
}

void call_into_with_new_digest(ThreadCalls& calls, RunningCall& running, CallValues& arguments) {
  running.thread->part<ParameterNames>().name_arguments(
      running, calls.describer.add_arguments(running, arguments.boxed()));
  running.started_ns = running.call.time_ns = calls.clock.now_ns();
  running.sink->call_into(running.call, running.digest, /*is_described=*/true);
}

void step_out_with_new_digest(ThreadCalls& calls, RunningCall& running, CallValues& results) {
  calls.describer.add_results(running, results.boxed());
  running.sink->step_out(running.call, calls.results, /*is_described=*/true);
}

void call_into_described(ThreadCalls& calls, RunningCall& running, CallValues& arguments,
                         const OutsideOp* outside) {
  const Needs& needs = running.sink->session().needs;
  const Details& details = needs.details;
  running.has_collected = true;
  running.accelerator = accelerator_of(running.serving, arguments);
  if (details.shapes || needs.explanations) {
    const c10::ArrayRef<c10::IValue> values = arguments.boxed();
    const DescribedCall call{running, values, calls.describer.add_arguments(running, values),
                             calls.locator};
    for (const auto collect : Collectors::of(*running.sink).before_op) collect(call);
  }
  if (outside != nullptr && (details.shapes || outside->op->is(Op::kNote))) {
    for (const Value& extra : outside->extras) running.call.arguments.add(extra.kind) = extra;
  }
  if (needs.start_times) running.started_ns = running.call.time_ns = calls.clock.now_ns();
  if (running.wanted) running.sink->call_into(running.call);
  if (running.has_snapshot) snapshot_before_op(running);
  // Printing a line is not timed.
  if (details.timing && !needs.start_times) running.started_ns = calls.clock.now_ns();
}

void step_out_described(ThreadCalls& calls, RunningCall& running, CallValues& results) {
  if (running.sink->session().needs.details.shapes) {
    const c10::ArrayRef<c10::IValue> values = results.boxed();
    const DescribedCall call{running, values, calls.describer.add_results(running, values),
                             calls.locator};
    for (const auto collect : Collectors::of(*running.sink).after_op) collect(call);
  }
  if (running.wanted) running.sink->step_out(running.call);
}

void step_out_raising(ThreadCalls& calls, RunningCall& running) {
  const std::vector<DescribedTensor> none;
  for (const auto collect : Collectors::of(*running.sink).after_error)
    collect({running, {}, none, calls.locator});
  if (running.wanted) running.sink->step_out(running.call);
}

}  // namespace simple_trace::capture
