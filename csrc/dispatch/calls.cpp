#include "dispatch/calls.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <deque>

#include "analysis/nan_watch.h"
#include "dispatch/accelerator.h"
#include "dispatch/describe.h"
#include "dispatch/input_figures.h"
#include "dispatch/locator.h"
#include "dispatch/python_ops.h"
#include "dispatch/result_figures.h"
#include "dispatch/thread_mark.h"
#include "sinks/messages.h"
#include "trace/clock.h"
#include "trace/gaps.h"
#include "trace/per_thread.h"
#include "trace/spelling.h"
#include "trace/switchboard.h"

namespace simple_trace::dispatch {
namespace {

constexpr size_t kMaxErrorLength = 1000;

struct ThreadCalls {
  Operators operators;
  Describer describer;
  Locator locator;
  ResultFigures result_figures;
  std::deque<Frame> frames;  // reused, so that their buffers are too
  size_t depth = 0;
  Frame* top = nullptr;

  Frame& push() {
    if (depth == frames.size()) frames.emplace_back();
    Frame& frame = frames[depth++];
    frame.parent = std::exchange(top, &frame);
    return frame;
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

bool is_top_level(const Frame& frame, const Lane& lane) {
  return frame.parent == nullptr || frame.parent->lane.get() != &lane;
}

// Returns false if the op is outside the steps to be traced.
bool locate(ThreadCalls& thread, Frame& frame, const Lane& lane,
            c10::ArrayRef<c10::IValue> arguments) {
  const Session& session = lane.session();
  if (!session.needs_where) {
    frame.call.where = {};
  } else if (is_top_level(frame, lane)) {
    frame.call.where = thread.locator.locate(*frame.serving.schema, arguments, session.steps);
  } else {
    frame.call.where = frame.parent->call.where;
  }
  if (frame.call.where.step > session.step_range.last) rest_or_wake();
  if (session.step_range.contains(frame.call.where.step)) return true;
  lane.session().passed_over_steps.store(true, std::memory_order_relaxed);
  return false;
}

bool is_non_blocking(const Frame& frame, c10::ArrayRef<c10::IValue> arguments) {
  const std::optional<size_t> position = frame.serving.schema->non_blocking;
  return position && arguments[*position].isBool() && arguments[*position].toBool();
}

void call_into(ThreadCalls& thread, Frame& frame, c10::ArrayRef<c10::IValue> arguments,
               const OutsideOp* outside) {
  const Details& details = frame.lane->session().details;
  const Frame* parent = frame.parent;
  frame.inside_kernel =
      parent != nullptr && (parent->inside_kernel || parent->call.op->is(Op::kTorchKernel));
  if (details.only_for_nan && frame.inside_kernel) {
    frame.shown = false;
    frame.accelerator.reset();
    return;
  }
  frame.accelerator = accelerator_of(frame.serving, arguments);
  note_cpu_fallback(frame);
  if (details.shapes) {
    const auto& described = thread.describer.add_arguments(frame, arguments);
    if (details.figures.any()) {
      frame.copies_late = frame.accelerator && !details.sync && is_non_blocking(frame, arguments);
      thread.result_figures.begin(frame);
      meet_inputs(frame, described);
    }
  }
  if (outside != nullptr && (details.shapes || outside->op->is(Op::kNote))) {
    for (const Value& fact : outside->facts) frame.call.arguments.add(fact.kind) = fact;
  }
  // The time that it takes to print a line is not the op's.
  if (details.for_analysis) frame.call.time_ns = now_ns();
  if (frame.shown) frame.lane->call_into(frame.call);
  if (details.timing && details.printed) frame.call.time_ns = now_ns();
}

template <class Find>
Frame* begin(c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments,
             const OutsideOp* outside, const Find& find_operator) {
  auto* thread = per_thread<ThreadCalls>();
  if (thread == nullptr) return nullptr;
  if (thread_is_muted() || (thread->top != nullptr && !thread->top->lane)) {
    thread->result_figures.forget_readings();
    return nullptr;
  }
  Frame& frame = thread->push();
  std::shared_ptr<Lane> lane = Lane::current();
  if (!lane || fake_mode_is_active(keys)) return &frame;
  try {
    frame.serving = find_operator(*thread, frame);
    if (!locate(*thread, frame, *lane, arguments)) return &frame;
    if (Where& where = frame.call.where;
        outside != nullptr && outside->site != nullptr && where.known())
      where.site = &thread->locator.moved_to(*where.site, *outside->site);
    frame.shown = lane->begin(*frame.serving.op, frame.call);
    frame.lane = lane;
    call_into(*thread, frame, arguments, outside);
    return &frame;
  } catch (const std::exception& failure) {
    thread->pop();
    stop_after_failure(lane->session(), failure.what());
    return nullptr;
  }
}

// Runs `fill` and the step-out, and pops the frame whatever happens.
template <class Fill>
void finish(Frame& frame, const Fill& fill) {
  ThreadCalls& thread = *per_thread<ThreadCalls>();
  if (frame.lane) {
    try {
      Call& call = frame.call;
      if (frame.lane->session().details.timing) call.duration_ns = now_ns() - call.time_ns;
      if (call.where.known() && is_top_level(frame, *frame.lane))
        thread.locator.claim_new_nodes(*call.where.site);
      fill(thread);
      if (frame.shown) frame.lane->step_out(frame.call);
    } catch (const std::exception& failure) {
      stop_after_failure(frame.lane->session(), failure.what());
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

Frame* enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
             c10::ArrayRef<c10::IValue> arguments) {
  return begin(keys, arguments, nullptr, [&](ThreadCalls& thread, Frame& /*frame*/) {
    return thread.operators.find(op, keys, arguments);
  });
}

Frame* enter(const OutsideOp& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::DispatchKeySet keys = keys_of(arguments);
  return begin(keys, arguments, &op, [&](ThreadCalls& /*thread*/, Frame& frame) {
    return outside_operator(op, keys, arguments.size(), frame.outside_schema);
  });
}

void after_launch(const Frame& frame) {
  if (!frame.lane || !frame.accelerator) return;
  const Op& op = *frame.call.op;
  if (op.is(Op::kTorchKernel) && !op.is(Op::kAllocation) && !frame.serving.schema->ignores_values)
    note_kernel_launched();
  if (frame.lane->session().details.sync) wait_for_stream(*frame.accelerator);
}

void leave(Frame& frame, c10::ArrayRef<c10::IValue> results) {
  finish(frame, [&](ThreadCalls& thread) {
    const Details& details = frame.lane->session().details;
    if (!details.shapes || (details.only_for_nan && frame.inside_kernel)) return;
    const auto& described = thread.describer.add_results(frame, results);
    if (details.observed && is_top_level(frame, *frame.lane)) show_to_check(frame.call, described);
    if (details.figures.any()) thread.result_figures.fill(frame, described, details);
  });
}

void leave_after_waiting(Frame& frame, c10::ArrayRef<c10::IValue> results) {
  try {
    after_launch(frame);
  } catch (const std::exception&) {
    return leave_raising(frame, std::current_exception());
  }
  leave(frame, results);
}

void raise_if_harm_found() {
  const Lane* lane = Lane::current().get();
  analysis::NanWatch* watch = lane != nullptr ? lane->nan_watch() : nullptr;
  const auto* thread = watch != nullptr ? per_thread<ThreadCalls>() : nullptr;
  if (thread == nullptr || thread->depth > 0) return;
  // A thread of a library's own, such as gloo's, would swallow the error.
  const Where& last = thread->frames.front().call.where;
  if (host != nullptr && last.site->file.empty() && last.phase != Phase::Backward) return;
  if (const auto report = watch->take_error()) raise_non_finite(*report);
}

void leave_raising(Frame& frame, const std::exception_ptr& exception) {
  finish(frame, [&](ThreadCalls& thread) {
    thread.result_figures.forget_readings();
    frame.call.raised = true;
    // The net cannot see the exception, but it usually came through the fallback from a nested op.
    frame.call.error = exception ? first_line_of(exception) : frame.nested_error;
    if (frame.parent != nullptr) frame.parent->nested_error = frame.call.error;
    if (is_device_error(frame.call.error)) {
      note_device_error();
      if (!frame.lane->session().details.sync)
        report_later(std::string(kSyncAdvice),
                     c10::str("it was raised by ", frame.call.op->name.text()));
    }
    read_inputs_after_error(frame);
    if (frame.lane->session().details.observed && is_top_level(frame, *frame.lane))
      show_to_check(frame.call, {});
  });
}

}  // namespace simple_trace::dispatch
