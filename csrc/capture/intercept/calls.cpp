#include "capture/intercept/calls.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "base/messages.h"
#include "base/text.h"
#include "capture/collectors/stats/accelerator.h"
#include "capture/collectors/stats/selection.h"
#include "capture/collectors/training/training_watch.h"
#include "capture/intercept/delivery.h"
#include "capture/intercept/key.h"
#include "capture/intercept/python_bridge.h"
#include "capture/intercept/thread_calls.h"
#include "capture/intercept/thread_tags.h"
#include "capture/locate/nodes.h"
#include "event/gaps.h"
#include "session/switches.h"
#include "session/tasks.h"
#include "session/thread_state.h"

namespace simple_trace::capture {
namespace {

constexpr size_t kMaxErrorLength = 1000;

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

[[gnu::noinline]] void stop_if_asked(ThreadCalls& calls, ThreadSink& sink) {
  while (const std::optional<std::string> reason = sink.take_stop()) {
    report(*reason);
    calls.debugger_has_raised |= open_debugger();
    calls.top->thread->part<ResultStats>().forget_readings();
  }
}

void note_hidden_op(ThreadState& thread) {
  TrainingWatch::note_hidden_op();
  if (thread.is_muted_by_user() && thread.sink()) thread.sink()->session().note_hidden_op();
}

// A later call may take one of them, and it may have the address of a freed result.
[[gnu::noinline]] void note_untraced_results(RunningCall& outermost, CallValues& results) {
  for (RunningCall* running = &outermost; running != nullptr; running = running->inner) {
    ThreadSink* sink = running->own_sink.get();
    if (running->sink != nullptr || sink == nullptr || !sink->wants_untraced()) continue;
    const Op& op = *running->serving.op;
    if (op.is(Op::kView) && !op.is(Op::kBringsData) && !running->serving.writes) continue;
    for (const c10::IValue& result : results.boxed()) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        if (const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage())
          sink->note_untraced(storage_number(storage.unsafeGetStorageImpl()));
      });
    }
  }
}

template <class Find>
[[gnu::always_inline]] inline RunningCall* begin_in_layer(ThreadState& thread, RunningCall* outer,
                                                          c10::DispatchKeySet keys,
                                                          CallValues& arguments,
                                                          const OutsideOp* outside,
                                                          const Find& find_operator) {
  auto& calls = thread.part<ThreadCalls>();
  const bool is_hidden = is_muted(thread) || (calls.top != nullptr && calls.top->sink == nullptr);
  if (is_hidden) [[unlikely]] {
    thread.part<ResultStats>().forget_readings();
    if (calls.top == nullptr) note_hidden_op(thread);
    // What the user hides may still reach traced ops: see note_untraced_results().
    if (calls.top != nullptr || !thread.is_muted_by_user()) return nullptr;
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
    if (is_hidden || !locate(calls, running, *sink, arguments)) return &running;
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

// `fill` steps out. Whatever happens, the call is no longer running afterwards.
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
      fill(running, calls);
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

void after_launch(RunningCall& outermost) {
  for (RunningCall* running = &outermost; running != nullptr; running = running->inner) {
    if (running->sink == nullptr || !running->accelerator) continue;
    const Op& op = *running->call.op;
    if (op.is(Op::kTorchKernel) && !ignores_values(op)) note_kernel_launched();
    if (running->sink->session().needs.details.sync) wait_after_op(*running);
  }
}

void leave(RunningCall& outermost, CallValues& results) {
  if (outermost.sink == nullptr || outermost.inner != nullptr) [[unlikely]]
    note_untraced_results(outermost, results);
  finish(outermost, [&](RunningCall& running, ThreadCalls& calls)
                        __attribute__((always_inline)) { step_out(calls, running, results); });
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
  finish(outermost, [&](RunningCall& running, ThreadCalls& calls) {
    running.call.raised = true;
    // The observer cannot see the exception, but the fallback usually saw it in a nested op.
    running.call.error = exception ? first_line_of(exception) : running.nested_error;
    if (running.parent != nullptr) {
      running.parent->nested_error = running.call.error;
      running.parent->has_collected = true;
    }
    if (is_device_error(running.call.error)) {
      note_error_of(running);
      if (!running.sink->session().needs.details.sync)
        report_later(std::string(kSyncAdvice),
                     c10::str("it was raised by ", running.call.op->name.text()));
    }
    step_out_raising(calls, running);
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
