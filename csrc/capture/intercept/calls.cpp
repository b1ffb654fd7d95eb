#include "capture/intercept/calls.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <vector>

#include "base/clock.h"
#include "base/messages.h"
#include "base/text.h"
#include "capture/describe/describer.h"
#include "capture/describe/groups.h"
#include "capture/describe/parameters.h"
#include "capture/intercept/key.h"
#include "capture/intercept/python_bridge.h"
#include "capture/intercept/thread_tags.h"
#include "capture/keep/snapshot_store.h"
#include "capture/locate/locator.h"
#include "capture/locate/nodes.h"
#include "capture/measure/accelerator.h"
#include "capture/measure/selection.h"
#include "capture/measure/touched.h"
#include "capture/watch/living_storages.h"
#include "capture/watch/training_watch.h"
#include "event/gaps.h"
#include "session/switches.h"
#include "session/tasks.h"
#include "session/thread_state.h"

namespace simple_trace::capture {
namespace {

constexpr size_t kMaxErrorLength = 1000;

// The ops that are running on one thread, and the caches that serve them.
struct ThreadCalls final : ThreadState::Part {
  static constexpr auto kSlot = ThreadState::kRunningCalls;

  Operators operators;
  Describer describer;
  Locator locator;
  ResultStats result_stats;
  std::vector<std::unique_ptr<RunningCall>> stack;  // reused, so that their buffers are too
  size_t depth = 0;
  RunningCall* top = nullptr;
  bool debugger_has_raised = false;

  RunningCall& push() {
    if (depth == stack.size()) stack.push_back(std::make_unique<RunningCall>());
    RunningCall& running = *stack[depth++];
    running.parent = std::exchange(top, &running);
    return running;
  }

  void pop() {
    if (top->has_snapshot) end_snapshot(*top);
    top->written.clear();
    top->unread.clear();
    if (top->touch.kind != Touch::None) top->touch = {};
    top->freed.clear();
    top->nested_error.clear();
    if (top->sink != nullptr) top->sink->end();
    top->sink = nullptr;
    top->own_sink = nullptr;
    top = top->parent;
    if (--depth == 0) operators.release_outdated();
  }
};

bool fake_mode_is_active(c10::DispatchKeySet keys) {
  using Modes = c10::impl::TorchDispatchModeTLS;
  return keys.has(c10::DispatchKey::Fake) ||
         (keys.has(c10::DispatchKey::Python) &&
          Modes::get_mode(c10::impl::TorchDispatchModeKey::FAKE).has_value());
}

std::string first_line_of(const std::exception_ptr& exception) {
  std::string_view message;
  try {
    std::rethrow_exception(exception);
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
    return {};
  }
  return std::string(prefix(first_line(message), kMaxErrorLength));
}

bool is_top_level(const RunningCall& running, const ThreadSink& sink) {
  return running.parent == nullptr || running.parent->sink != &sink;
}

// Returns false if the op is outside the steps to be traced.
bool locate(ThreadCalls& calls, RunningCall& running, const ThreadSink& sink,
            c10::ArrayRef<c10::IValue> arguments) {
  const Session& session = sink.session();
  if (!session.needs_where) {
    running.call.where = {};
  } else if (is_top_level(running, sink)) {
    running.call.where = calls.locator.locate(running, arguments, session);
  } else {
    running.call.where = running.parent->call.where;
  }
  if (running.call.where.step > session.step_range.last) update_idle_sessions();
  if (session.step_range.contains(running.call.where.step)) return true;
  sink.session().passed_over_steps.store(true, std::memory_order_relaxed);
  return false;
}

bool is_non_blocking(const RunningCall& running, c10::ArrayRef<c10::IValue> arguments) {
  const std::optional<size_t> position = running.serving.schema->non_blocking;
  return position && arguments[*position].isBool() && arguments[*position].toBool();
}

void call_into(ThreadCalls& calls, RunningCall& running, c10::ArrayRef<c10::IValue> arguments,
               const OutsideOp* outside) {
  const Needs& needs = running.sink->session().needs;
  const Details& details = needs.details;
  const RunningCall* parent = running.parent;
  running.inside_kernel =
      parent != nullptr && (parent->inside_kernel || parent->call.op->is(Op::kTorchKernel));
  if (running.inside_kernel && !needs.kernel_insides) {
    running.wanted = false;
    running.accelerator.reset();
    return;
  }
  running.accelerator = accelerator_of(running.serving, arguments);
  note_cpu_fallback(running);
  if (details.shapes || needs.explanations) {
    const auto& described = calls.describer.add_arguments(running, arguments);
    if (needs.explanations) {
      running.thread->part<ParameterNames>().name_arguments(running, described);
      if (running.call.op->is(Op::kCollective)) describe_group(running, arguments);
    }
    if (details.stats.any()) {
      running.copies_late =
          running.accelerator && !details.sync && is_non_blocking(running, arguments);
      calls.result_stats.begin(running);
      plan_touch(running, arguments);
      read_new_inputs(running, described);
    }
    if (details.memory) follow_arguments(running, described);
    if (details.training)
      running.thread->part<TrainingWatch>().begin(running, arguments,
                                                  calls.locator.reentrant_checkpoint());
    if (running.sink->dump_store() != nullptr)
      begin_snapshot(running, arguments, described, calls.locator.module_call());
  }
  if (outside != nullptr && (details.shapes || outside->op->is(Op::kNote))) {
    for (const Value& extra : outside->extras) running.call.arguments.add(extra.kind) = extra;
  }
  // If the consumers allow it, read the clock last, so that printing a line is not timed.
  const bool reads_clock_last = details.timing && (needs.waits_for_devices || !needs.start_times);
  if (needs.start_times) running.call.time_ns = now_ns();
  if (running.wanted) running.sink->call_into(running.call);
  if (running.has_snapshot) snapshot_before_op(running);
  if (reads_clock_last) running.call.time_ns = now_ns();
}

void stop_if_asked(ThreadCalls& calls, ThreadSink& sink) {
  if (!sink.session().needs.may_stop) [[likely]]
    return;
  while (const std::optional<std::string> reason = sink.take_stop()) {
    report(*reason);
    calls.debugger_has_raised |= open_debugger();
    calls.result_stats.forget_readings();
  }
}

void note_hidden_op(ThreadState& thread) {
  TrainingWatch::note_hidden_op();
  if (thread.is_muted_by_user() && thread.sink()) thread.sink()->session().note_hidden_op();
}

template <class Find>
RunningCall* begin_in_layer(ThreadState& thread, RunningCall* outer, c10::DispatchKeySet keys,
                            c10::ArrayRef<c10::IValue> arguments, Tensors tensors,
                            const OutsideOp* outside, const Find& find_operator) {
  auto& calls = thread.part<ThreadCalls>();
  if (is_muted(thread) || (calls.top != nullptr && calls.top->sink == nullptr)) {
    calls.result_stats.forget_readings();
    if (calls.top == nullptr) note_hidden_op(thread);
    return nullptr;
  }
  RunningCall& running = calls.push();
  running.thread = &thread;
  running.tensors = tensors;
  running.layer = thread.layer();
  running.outer = outer;
  running.inner = nullptr;
  running.has_marked_module_call = outer != nullptr && outer->has_marked_module_call;
  const std::shared_ptr<ThreadSink>& current = thread.sink();
  ThreadSink* sink = current.get();
  if (sink == nullptr || fake_mode_is_active(keys)) return &running;
  if (is_top_level(running, *sink)) running.own_sink = current;
  try {
    running.serving = find_operator(calls, running);
    if (!locate(calls, running, *sink, arguments)) return &running;
    if (Where& where = running.call.where;
        outside != nullptr && outside->site != nullptr && where.known())
      where.site = &calls.locator.combined(*where.site, *outside->site, *where.site);
    running.wanted = sink->begin(*running.serving.op, running.call);
    running.sink = sink;
    call_into(calls, running, arguments, outside);
    stop_if_asked(calls, *sink);
    return &running;
  } catch (const std::exception& failure) {
    const std::shared_ptr<ThreadSink> kept = running.own_sink;
    calls.pop();
    stop_after_failure(sink->session(), failure.what());
    return nullptr;
  }
}

// Returns the call in the outermost layer that traces it.
template <class... Details>
RunningCall* begin(ThreadState& thread, const Details&... details) {
  RunningCall* outermost = nullptr;
  RunningCall* outer = nullptr;
  thread.for_each_layer([&] {
    if (RunningCall* running = begin_in_layer(thread, outer, details...))
      outer = (outer != nullptr ? outer->inner : outermost) = running;
  });
  return outermost;
}

// Runs `fill` and steps out. Whatever happens, the call is no longer running afterwards.
template <class Fill>
void finish_in_layer(RunningCall& running, const Fill& fill) {
  auto& calls = running.thread->part<ThreadCalls>();
  if (running.sink != nullptr) {
    try {
      Call& call = running.call;
      const Needs& needs = running.sink->session().needs;
      if (needs.details.timing) call.duration_ns = now_ns() - call.time_ns;
      if (call.where.known() && is_top_level(running, *running.sink))
        calls.locator.claim_new_nodes(call);
      if (needs.explanations && !running.written.empty()) note_writes(running);
      fill(running, calls, needs);
      if (running.wanted) running.sink->step_out(call);
      stop_if_asked(calls, *running.sink);
    } catch (const std::exception& failure) {
      stop_after_failure(running.sink->session(), failure.what());
    }
  }
  calls.pop();
  if (calls.depth == 0) report_queued();
}

template <class Fill>
void finish(RunningCall& outermost, const Fill& fill) {
  if (outermost.inner == nullptr && outermost.layer == outermost.thread->layer()) [[likely]]
    return finish_in_layer(outermost, fill);
  if (outermost.inner != nullptr) finish(*outermost.inner, fill);
  const ThreadState::InLayer its_own(*outermost.thread, outermost.layer);
  finish_in_layer(outermost, fill);
}

std::optional<FindingError> take_error_of_layer(ThreadState& thread) {
  ThreadSink* sink = thread.sink().get();
  if (sink == nullptr || !sink->session().needs.may_raise) [[likely]]
    return std::nullopt;
  const auto& calls = thread.part<ThreadCalls>();
  if (calls.depth > 0 || calls.stack.empty()) return std::nullopt;
  // In a Python program, a library's own thread, such as gloo's, would swallow the error or die of
  // it. One that has a guard of its own expects it.
  const Where& last = calls.stack.front()->call.where;
  const bool has_line = !last.site->file.empty() &&
                        (!calls.locator.was_native() || sink->session().options.this_thread);
  if (python_hooks != nullptr && !has_line && last.phase != Phase::Backward) return std::nullopt;
  return sink->take_error();
}

}  // namespace

ThreadState* traced_thread() {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return nullptr;
  follow_task(*thread);
  if (thread->depends_on_tags()) thread->note_newest_tag(newest_thread_tag());
  return thread->sink() ? thread : nullptr;
}

RunningCall* enter(ThreadState& thread, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   c10::ArrayRef<c10::IValue> arguments, Tensors tensors) {
  return begin(thread, keys, arguments, tensors, static_cast<const OutsideOp*>(nullptr),
               [&](ThreadCalls& calls, RunningCall& /*running*/) {
                 return calls.operators.find(op, keys, arguments);
               });
}

RunningCall* enter(ThreadState& thread, const OutsideOp& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::DispatchKeySet keys = keys_of(arguments);
  return begin(thread, keys, arguments, Tensors::MayBeReleased, &op,
               [&](ThreadCalls& /*calls*/, RunningCall& running) {
                 return outside_operator(op, keys, arguments.size(), running.outside_schema);
               });
}

void after_launch(const RunningCall& outermost) {
  for (const RunningCall* running = &outermost; running != nullptr; running = running->inner) {
    if (running->sink == nullptr || !running->accelerator) continue;
    const Op& op = *running->call.op;
    if (op.is(Op::kTorchKernel) && !ignores_values(op)) note_kernel_launched();
    if (running->sink->session().needs.details.sync) wait_for_stream(*running->accelerator);
  }
}

void leave(RunningCall& outermost, c10::ArrayRef<c10::IValue> results) {
  finish(outermost, [&](RunningCall& running, ThreadCalls& calls, const Needs& needs) {
    if (!needs.details.shapes || (running.inside_kernel && !needs.kernel_insides)) return;
    const auto& described = calls.describer.add_results(running, results);
    for (size_t i = 0; needs.live_results && i < described.size(); ++i)
      running.call.live_results.push_back(described[i].tensor->unsafeGetTensorImpl());
    if (needs.details.stats.any()) calls.result_stats.fill(running, described, needs);
    if (needs.explanations) running.thread->part<ParameterNames>().name_results(running, described);
    if (needs.details.memory) follow_results(running, described);
    if (needs.details.training) running.thread->part<TrainingWatch>().end(running, results);
  });
}

void leave_after_waiting(RunningCall& running, c10::ArrayRef<c10::IValue> results) {
  try {
    after_launch(running);
  } catch (const std::exception&) {
    return leave_raising(running, std::current_exception());
  }
  leave(running, results);
}

void leave_raising(RunningCall& outermost, const std::exception_ptr& exception) {
  finish(outermost, [&](RunningCall& running, ThreadCalls& calls, const Needs& needs) {
    calls.result_stats.forget_readings();
    running.call.raised = true;
    // The observer cannot see the exception, but the fallback usually saw it in a nested op.
    running.call.error = exception ? first_line_of(exception) : running.nested_error;
    if (running.parent != nullptr) running.parent->nested_error = running.call.error;
    if (is_device_error(running.call.error)) {
      note_device_error();
      if (!needs.details.sync)
        report_later(std::string(kSyncAdvice),
                     c10::str("it was raised by ", running.call.op->name.text()));
    }
    read_inputs_after_error(running);
    if (needs.details.memory) follow_results(running, {});
  });
}

bool take_exception_of_debugger(ThreadState& thread) {
  bool has_raised = false;
  thread.for_each_layer([&] {
    auto& calls = thread.part<ThreadCalls>();
    has_raised |= calls.depth == 0 && std::exchange(calls.debugger_has_raised, false);
  });
  return has_raised;
}

// If several sessions have found the fault, the innermost one's report is raised, and only that.
std::optional<FindingError> take_error(ThreadState& thread) {
  std::optional<FindingError> innermost;
  thread.for_each_layer([&] {
    if (auto error = take_error_of_layer(thread)) innermost = std::move(error);
  });
  return innermost;
}

}  // namespace simple_trace::capture
