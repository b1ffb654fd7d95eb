#include "dispatch/intercept/calls.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <deque>

#include "analysis/live.h"
#include "base/clock.h"
#include "base/messages.h"
#include "base/text.h"
#include "dispatch/describe/describer.h"
#include "dispatch/intercept/key.h"
#include "dispatch/intercept/python_bridge.h"
#include "dispatch/intercept/thread_marks.h"
#include "dispatch/locate/locator.h"
#include "dispatch/measure/accelerator.h"
#include "dispatch/measure/selection.h"
#include "event/gaps.h"
#include "session/switches.h"
#include "session/thread_state.h"

namespace simple_trace::dispatch {
namespace {

constexpr size_t kMaxErrorLength = 1000;

struct ThreadCalls {
  Operators operators;
  Describer describer;
  Locator locator;
  ResultFigures result_figures;
  std::deque<RunningCall> stack;  // reused, so that their buffers are too
  size_t depth = 0;
  RunningCall* top = nullptr;

  RunningCall& push() {
    if (depth == stack.size()) stack.emplace_back();
    RunningCall& running = stack[depth++];
    running.parent = std::exchange(top, &running);
    return running;
  }

  void pop() {
    top->written.clear();
    top->unread.clear();
    top->freed.clear();
    top->nested_error.clear();
    if (top->lane) top->lane->end();
    top->lane = nullptr;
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

bool is_top_level(const RunningCall& running, const Lane& lane) {
  return running.parent == nullptr || running.parent->lane.get() != &lane;
}

// Returns false if the op is outside the steps to be traced.
bool locate(ThreadCalls& thread, RunningCall& running, const Lane& lane,
            c10::ArrayRef<c10::IValue> arguments) {
  const Session& session = lane.session();
  if (!session.needs_where) {
    running.call.where = {};
  } else if (is_top_level(running, lane)) {
    running.call.where = thread.locator.locate(*running.serving.schema, arguments, session.steps);
  } else {
    running.call.where = running.parent->call.where;
  }
  if (running.call.where.step > session.step_range.last) rest_or_wake();
  if (session.step_range.contains(running.call.where.step)) return true;
  lane.session().passed_over_steps.store(true, std::memory_order_relaxed);
  return false;
}

bool is_non_blocking(const RunningCall& running, c10::ArrayRef<c10::IValue> arguments) {
  const std::optional<size_t> position = running.serving.schema->non_blocking;
  return position && arguments[*position].isBool() && arguments[*position].toBool();
}

void call_into(ThreadCalls& thread, RunningCall& running, c10::ArrayRef<c10::IValue> arguments,
               const OutsideOp* outside) {
  const Details& details = running.lane->session().details;
  const RunningCall* parent = running.parent;
  running.inside_kernel =
      parent != nullptr && (parent->inside_kernel || parent->call.op->is(Op::kTorchKernel));
  if (details.only_for_nan && running.inside_kernel) {
    running.shown = false;
    running.accelerator.reset();
    return;
  }
  running.accelerator = accelerator_of(running.serving, arguments);
  note_cpu_fallback(running);
  if (details.shapes) {
    const auto& described = thread.describer.add_arguments(running, arguments);
    if (details.figures.any()) {
      running.copies_late =
          running.accelerator && !details.sync && is_non_blocking(running, arguments);
      thread.result_figures.begin(running);
      meet_inputs(running, described);
    }
  }
  if (outside != nullptr && (details.shapes || outside->op->is(Op::kNote))) {
    for (const Value& fact : outside->facts) running.call.arguments.add(fact.kind) = fact;
  }
  // The time that it takes to print a line is not the op's.
  if (details.for_analysis) running.call.time_ns = now_ns();
  if (running.shown) running.lane->call_into(running.call);
  if (details.timing && details.printed) running.call.time_ns = now_ns();
}

template <class Find>
RunningCall* begin(c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments,
                   const OutsideOp* outside, const Find& find_operator) {
  auto* thread = per_thread<ThreadCalls>();
  if (thread == nullptr) return nullptr;
  if (thread_is_muted() || (thread->top != nullptr && !thread->top->lane)) {
    thread->result_figures.forget_readings();
    return nullptr;
  }
  RunningCall& running = thread->push();
  std::shared_ptr<Lane> lane = Lane::current();
  if (!lane || fake_mode_is_active(keys)) return &running;
  try {
    running.serving = find_operator(*thread, running);
    if (!locate(*thread, running, *lane, arguments)) return &running;
    if (Where& where = running.call.where;
        outside != nullptr && outside->site != nullptr && where.known())
      where.site = &thread->locator.moved_to(*where.site, *outside->site);
    running.shown = lane->begin(*running.serving.op, running.call);
    running.lane = lane;
    call_into(*thread, running, arguments, outside);
    return &running;
  } catch (const std::exception& failure) {
    thread->pop();
    stop_after_failure(lane->session(), failure.what());
    return nullptr;
  }
}

// Runs `fill` and the step-out, and pops the running whatever happens.
template <class Fill>
void finish(RunningCall& running, const Fill& fill) {
  ThreadCalls& thread = *per_thread<ThreadCalls>();
  if (running.lane) {
    try {
      Call& call = running.call;
      if (running.lane->session().details.timing) call.duration_ns = now_ns() - call.time_ns;
      if (call.where.known() && is_top_level(running, *running.lane))
        thread.locator.claim_new_nodes(*call.where.site);
      fill(thread);
      if (running.shown) running.lane->step_out(running.call);
    } catch (const std::exception& failure) {
      stop_after_failure(running.lane->session(), failure.what());
    }
  }
  thread.pop();
  if (thread.depth == 0) report_queued();
}

}  // namespace

bool traces_this_thread() {
  const Lane* lane = Lane::current().get();
  if (lane == nullptr) return false;
  const uint64_t mark = lane->session().thread_mark;
  return mark == 0 || thread_has_mark(mark);
}

RunningCall* enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   c10::ArrayRef<c10::IValue> arguments) {
  return begin(keys, arguments, nullptr, [&](ThreadCalls& thread, RunningCall& /*running*/) {
    return thread.operators.find(op, keys, arguments);
  });
}

RunningCall* enter(const OutsideOp& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::DispatchKeySet keys = keys_of(arguments);
  return begin(keys, arguments, &op, [&](ThreadCalls& /*thread*/, RunningCall& running) {
    return outside_operator(op, keys, arguments.size(), running.outside_schema);
  });
}

void after_launch(const RunningCall& running) {
  if (!running.lane || !running.accelerator) return;
  const Op& op = *running.call.op;
  if (op.is(Op::kTorchKernel) && !op.is(Op::kAllocation) && !running.serving.schema->ignores_values)
    note_kernel_launched();
  if (running.lane->session().details.sync) wait_for_stream(*running.accelerator);
}

void leave(RunningCall& running, c10::ArrayRef<c10::IValue> results) {
  finish(running, [&](ThreadCalls& thread) {
    const Details& details = running.lane->session().details;
    if (!details.shapes || (details.only_for_nan && running.inside_kernel)) return;
    const auto& described = thread.describer.add_results(running, results);
    if (details.observed && is_top_level(running, *running.lane))
      show_to_check(running.call, described);
    if (details.figures.any()) thread.result_figures.fill(running, described, details);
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

void raise_if_harm_found() {
  const Lane* lane = Lane::current().get();
  analysis::NanWatch* watch = lane != nullptr ? lane->nan_watch() : nullptr;
  const auto* thread = watch != nullptr ? per_thread<ThreadCalls>() : nullptr;
  if (thread == nullptr || thread->depth > 0) return;
  // A thread of a library's own, such as gloo's, would swallow the error.
  const Where& last = thread->stack.front().call.where;
  if (host != nullptr && last.site->file.empty() && last.phase != Phase::Backward) return;
  if (const auto report = watch->take_error()) raise_non_finite(*report);
}

void leave_raising(RunningCall& running, const std::exception_ptr& exception) {
  finish(running, [&](ThreadCalls& thread) {
    thread.result_figures.forget_readings();
    running.call.raised = true;
    // The net cannot see the exception, but it usually came through the fallback from a nested op.
    running.call.error = exception ? first_line_of(exception) : running.nested_error;
    if (running.parent != nullptr) running.parent->nested_error = running.call.error;
    if (is_device_error(running.call.error)) {
      note_device_error();
      if (!running.lane->session().details.sync)
        report_later(std::string(kSyncAdvice),
                     c10::str("it was raised by ", running.call.op->name.text()));
    }
    read_inputs_after_error(running);
    if (running.lane->session().details.observed && is_top_level(running, *running.lane))
      show_to_check(running.call, {});
  });
}

}  // namespace simple_trace::dispatch
