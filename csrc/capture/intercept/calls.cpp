#include "capture/intercept/calls.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <vector>

#include "base/call_clock.h"
#include "base/messages.h"
#include "base/text.h"
#include "capture/describe/describer.h"
#include "capture/describe/digester.h"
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
  Digest results;
  CallClock clock;
  Locator locator;
  ResultStats result_stats;
  std::unique_ptr<RunningCall> outermost;
  RunningCall* top = nullptr;
  bool debugger_has_raised = false;

  [[gnu::always_inline]] RunningCall& push(ThreadState& thread) {
    std::unique_ptr<RunningCall>& next = top != nullptr ? top->child : outermost;
    if (!next) [[unlikely]]
      next = make_call(thread);
    return *(top = next.get());
  }

  [[gnu::always_inline]] void pop() {
    if (top->has_collected) release_collected();
    top->written.clear();
    if (top->sink != nullptr) top->sink->end();
    top->sink = nullptr;
    top->own_sink = nullptr;
    top = top->parent;
    if (top == nullptr) operators.release_outdated();
  }

 private:
  [[gnu::noinline]] std::unique_ptr<RunningCall> make_call(ThreadState& thread) const {
    auto made = std::make_unique<RunningCall>();
    std::tie(made->thread, made->layer, made->parent) = std::tuple(&thread, thread.layer(), top);
    return made;
  }

  [[gnu::noinline]] void release_collected() const {
    top->has_collected = false;
    if (top->has_snapshot) end_snapshot(*top);
    top->unread.clear();
    if (top->touch.kind != Touch::None) top->touch = {};
    top->freed.clear();
    top->nested_error.clear();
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

// Returns false if the op is to be left out.
[[gnu::always_inline]] inline bool locate(ThreadCalls& calls, RunningCall& running,
                                          const ThreadSink& sink, CallValues& arguments) {
  const Session& session = sink.session();
  Where& where = running.call.where;
  if (!is_top_level(running, sink)) {
    where = running.parent->call.where;
    return true;
  }
  where = session.needs_where ? calls.locator.locate(running, arguments, session) : Where{};
  // Batches are unpacked in the order in which they happen to arrive, which would shift the indexes
  // of the ops in between from run to run.
  if (const PythonHooks* hooks = python_hooks; session.needs_where
                                                   ? calls.locator.receives_batch()
                                                   : hooks != nullptr && hooks->receives_batch())
    return false;
  if (where.step > session.step_range.last) update_idle_sessions();
  if (session.step_range.contains(where.step)) return true;
  sink.session().passed_over_steps.store(true, std::memory_order_relaxed);
  return false;
}

bool is_non_blocking(const RunningCall& running, c10::ArrayRef<c10::IValue> arguments) {
  const std::optional<size_t> position = running.serving.schema->non_blocking;
  return position && arguments[*position].isBool() && arguments[*position].toBool();
}

// The arguments that an op writes to are among its results too.
[[gnu::noinline]] void hold_written(RunningCall& running, CallValues& arguments) {
  using Held = c10::MaybeOwned<c10::IValue>;
  const c10::ArrayRef<c10::IValue> values = arguments.boxed();
  for (const size_t i : running.serving.schema->written) {
    if (i >= values.size()) break;
    running.written.emplace_back(i, arguments.outlive_call()
                                        ? Held::borrowed(values[i])
                                        : Held::owned(std::in_place, values[i]));
  }
}

[[gnu::noinline]] void call_into_with_new_digest(ThreadCalls& calls, RunningCall& running,
                                                 CallValues& arguments) {
  running.thread->part<ParameterNames>().name_arguments(
      running, calls.describer.add_arguments(running, arguments.boxed()));
  running.started_ns = running.call.time_ns = calls.clock.now_ns();
  running.sink->call_into(running.call, running.digest, /*is_described=*/true);
}

[[gnu::noinline]] void step_out_with_new_digest(ThreadCalls& calls, RunningCall& running,
                                                CallValues& results) {
  calls.describer.add_results(running, results.boxed());
  running.sink->step_out(running.call, calls.results, /*is_described=*/true);
}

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

[[gnu::noinline]] void call_into_described(ThreadCalls& calls, RunningCall& running,
                                           CallValues& values, const OutsideOp* outside) {
  const Needs& needs = running.sink->session().needs;
  const Details& details = needs.details;
  running.has_collected = true;
  running.accelerator = accelerator_of(running.serving, values);
  if (details.shapes || needs.explanations) {
    const c10::ArrayRef<c10::IValue> arguments = values.boxed();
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
  if (needs.start_times) running.started_ns = running.call.time_ns = calls.clock.now_ns();
  if (running.wanted) running.sink->call_into(running.call);
  if (running.has_snapshot) snapshot_before_op(running);
  // Printing a line is not timed.
  if (details.timing && !needs.start_times) running.started_ns = calls.clock.now_ns();
}

[[gnu::noinline]] void step_out_described(ThreadCalls& calls, RunningCall& running,
                                          CallValues& values) {
  const Needs& needs = running.sink->session().needs;
  if (needs.details.shapes) {
    const c10::ArrayRef<c10::IValue> results = values.boxed();
    const auto& described = calls.describer.add_results(running, results);
    for (size_t i = 0; needs.live_results && i < described.size(); ++i)
      running.call.live_results.push_back(described[i].tensor->unsafeGetTensorImpl());
    if (needs.details.stats.any()) calls.result_stats.fill(running, described, needs);
    if (needs.explanations) running.thread->part<ParameterNames>().name_results(running, described);
    if (needs.details.memory) follow_results(running, described);
    if (needs.details.training) running.thread->part<TrainingWatch>().end(running, results);
  }
  if (running.wanted) running.sink->step_out(running.call);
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

[[gnu::noinline]] void stop_if_asked(ThreadCalls& calls, ThreadSink& sink) {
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
[[gnu::always_inline]] inline RunningCall* begin_in_layer(ThreadState& thread, RunningCall* outer,
                                                          c10::DispatchKeySet keys,
                                                          CallValues& arguments,
                                                          const OutsideOp* outside,
                                                          const Find& find_operator) {
  auto& calls = thread.part<ThreadCalls>();
  if (is_muted(thread) || (calls.top != nullptr && calls.top->sink == nullptr)) [[unlikely]] {
    calls.result_stats.forget_readings();
    if (calls.top == nullptr) note_hidden_op(thread);
    return nullptr;
  }
  RunningCall& running = calls.push(thread);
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
    if (sink->session().needs.may_stop) stop_if_asked(calls, *sink);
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
[[gnu::always_inline]] inline RunningCall* begin(ThreadState& thread, Details&&... details) {
  RunningCall* outermost = nullptr;
  RunningCall* outer = nullptr;
  thread.for_each_layer([&]() __attribute__((always_inline)) {
    if (RunningCall* running = begin_in_layer(thread, outer, details...))
      outer = (outer != nullptr ? outer->inner : outermost) = running;
  });
  return outermost;
}

// Runs `fill` and steps out. Whatever happens, the call is no longer running afterwards.
template <class Fill>
[[gnu::always_inline]] inline void finish_in_layer(RunningCall& running, const Fill& fill) {
  auto& calls = running.thread->part<ThreadCalls>();
  if (running.sink != nullptr) {
    try {
      Call& call = running.call;
      const Needs& needs = running.sink->session().needs;
      if (needs.details.timing) call.duration_ns = calls.clock.now_ns() - running.started_ns;
      if (call.where.known() && is_top_level(running, *running.sink))
        calls.locator.claim_new_nodes(call);
      if (needs.explanations && !running.written.empty()) note_writes(running);
      fill(running, calls, needs);
      if (needs.may_stop) stop_if_asked(calls, *running.sink);
    } catch (const std::exception& failure) {
      stop_after_failure(running.sink->session(), failure.what());
    }
  }
  calls.pop();
  if (calls.top == nullptr) report_queued();
}

template <class Fill>
[[gnu::noinline]] void finish_in_layers(RunningCall& outermost, const Fill& fill) {
  if (outermost.inner != nullptr) finish_in_layers(*outermost.inner, fill);
  const ThreadState::InLayer its_own(*outermost.thread, outermost.layer);
  finish_in_layer(outermost, fill);
}

template <class Fill>
[[gnu::always_inline]] inline void finish(RunningCall& outermost, const Fill& fill) {
  if (outermost.inner == nullptr && outermost.layer == outermost.thread->layer()) [[likely]]
    return finish_in_layer(outermost, fill);
  finish_in_layers(outermost, fill);
}

std::optional<FindingError> take_error_of_layer(ThreadState& thread) {
  ThreadSink* sink = thread.sink().get();
  if (sink == nullptr || !sink->session().needs.may_raise) [[likely]]
    return std::nullopt;
  const auto& calls = thread.part<ThreadCalls>();
  if (calls.top != nullptr || !calls.outermost) return std::nullopt;
  // In a Python program, a library's own thread, such as gloo's, would swallow the error or die of
  // it. One that has a guard of its own expects it.
  const Where& last = calls.outermost->call.where;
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
                   CallValues& arguments) {
  return begin(thread, keys, arguments, static_cast<const OutsideOp*>(nullptr),
               [&](ThreadCalls& calls, RunningCall& /*running*/)
                   __attribute__((always_inline)) -> const Operator& {
                     return calls.operators.find(op, keys, arguments);
                   });
}

RunningCall* enter(ThreadState& thread, const OutsideOp& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::DispatchKeySet keys = keys_of(arguments);
  BoxedValues values(arguments);
  return begin(thread, keys, values, &op, [&](ThreadCalls& /*calls*/, RunningCall& running) {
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

void leave(RunningCall& outermost, CallValues& results) {
  finish(outermost, [&](RunningCall& running, ThreadCalls& calls,
                        const Needs& needs) __attribute__((always_inline)) {
    if (running.inside_kernel && !needs.kernel_insides) return;
    if (!running.sink->takes_digests() || !step_out_by_digest(calls, running, results))
      step_out_described(calls, running, results);
  });
}

void leave_after_waiting(RunningCall& running, c10::ArrayRef<c10::IValue> results) {
  try {
    after_launch(running);
  } catch (const std::exception&) {
    return leave_raising(running, std::current_exception());
  }
  BoxedValues values(results);
  leave(running, values);
}

void leave_raising(RunningCall& outermost, const std::exception_ptr& exception) {
  finish(outermost, [&](RunningCall& running, ThreadCalls& calls, const Needs& needs) {
    calls.result_stats.forget_readings();
    running.call.raised = true;
    // The observer cannot see the exception, but the fallback usually saw it in a nested op.
    running.call.error = exception ? first_line_of(exception) : running.nested_error;
    if (running.parent != nullptr) {
      running.parent->nested_error = running.call.error;
      running.parent->has_collected = true;
    }
    if (is_device_error(running.call.error)) {
      note_device_error();
      if (!needs.details.sync)
        report_later(std::string(kSyncAdvice),
                     c10::str("it was raised by ", running.call.op->name.text()));
    }
    read_inputs_after_error(running);
    if (needs.details.memory) follow_results(running, {});
    if (running.wanted) running.sink->step_out(running.call);
  });
}

bool take_exception_of_debugger(ThreadState& thread) {
  bool has_raised = false;
  thread.for_each_layer([&] {
    auto& calls = thread.part<ThreadCalls>();
    has_raised |= calls.top == nullptr && std::exchange(calls.debugger_has_raised, false);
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
