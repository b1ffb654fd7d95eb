#pragma once

#include "capture/collectors/stats/accelerator.h"
#include "capture/describe/digester.h"
#include "capture/intercept/thread_calls.h"

// Gives a call to its sink: as a digest if that will do, and otherwise described in full. What
// nearly every call runs is inline, and the rest is kept out of its way.
namespace simple_trace::capture {

// The arguments that an op writes to are among its results too.
[[gnu::noinline]] void hold_written(RunningCall& running, CallValues& arguments);
[[gnu::noinline]] void call_into_with_new_digest(ThreadCalls& calls, RunningCall& running,
                                                 CallValues& arguments);
[[gnu::noinline]] void step_out_with_new_digest(ThreadCalls& calls, RunningCall& running,
                                                CallValues& results);
[[gnu::noinline]] void call_into_described(ThreadCalls& calls, RunningCall& running,
                                           CallValues& arguments, const OutsideOp* outside);
[[gnu::noinline]] void step_out_described(ThreadCalls& calls, RunningCall& running,
                                          CallValues& results);
void step_out_raising(ThreadCalls& calls, RunningCall& running);

// These two describe the values only if the recording has not met their digest. They return false,
// having done nothing, if there is no digest.
[[gnu::always_inline]] inline bool call_into_by_digest(ThreadCalls& calls, RunningCall& running,
                                                       CallValues& arguments) {
  Digester digester(running.digest, running.serving.schema_hash,
                    running.thread->part<ParameterNames>(), running.parent == nullptr);
  arguments.add_to(digester);
  if (!digester.finish()) return false;
  running.accelerator =
      may_use_accelerator(running.serving) ? digester.accelerator() : std::nullopt;
  running.started_ns = running.call.time_ns = calls.clock.now_ns();
  if (!running.sink->call_into(running.call, running.digest, /*is_described=*/false))
    call_into_with_new_digest(calls, running, arguments);
  return true;
}

[[gnu::always_inline]] inline bool step_out_by_digest(ThreadCalls& calls, RunningCall& running,
                                                      CallValues& results) {
  Digester digester(calls.results, Digest::kOfNothing, running.thread->part<ParameterNames>(),
                    /*seeks_names=*/false);
  results.add_to(digester);
  for (const auto& [position, value] : running.written)
    for_each_tensor(*value, [&](const at::Tensor& tensor) { digester.add_written(tensor); });
  if (!digester.finish()) return false;
  if (!running.sink->step_out(running.call, calls.results, /*is_described=*/false))
    step_out_with_new_digest(calls, running, results);
  return true;
}

[[gnu::always_inline]] inline void call_into(ThreadCalls& calls, RunningCall& running,
                                             CallValues& arguments, const OutsideOp* outside) {
  const Needs& needs = running.sink->session().needs;
  const RunningCall* parent = running.parent;
  running.inside_kernel =
      parent != nullptr && (parent->inside_kernel || parent->call.op->is(Op::kTorchKernel));
  if (running.inside_kernel && !needs.kernel_insides) {
    running.wanted = false;
    running.accelerator.reset();
    return;
  }
  if (parent != nullptr && parent->accelerator) note_cpu_fallback(running);
  if (running.serving.writes && (needs.details.shapes || needs.explanations))
    hold_written(running, arguments);
  if (needs.explanations) running.thread->part<ParameterNames>().begin_call(running);
  if (!running.sink->takes_digests() || !running.serving.may_be_digested ||
      !call_into_by_digest(calls, running, arguments))
    call_into_described(calls, running, arguments, outside);
}

[[gnu::always_inline]] inline void step_out(ThreadCalls& calls, RunningCall& running,
                                            CallValues& results) {
  if (running.inside_kernel && !running.sink->session().needs.kernel_insides) return;
  if (!running.sink->takes_digests() || !step_out_by_digest(calls, running, results))
    step_out_described(calls, running, results);
}

}  // namespace simple_trace::capture
