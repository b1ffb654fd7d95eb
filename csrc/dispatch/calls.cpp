#include "dispatch/calls.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <chrono>
#include <deque>

#include "dispatch/accelerator.h"
#include "dispatch/describe.h"
#include "dispatch/result_figures.h"
#include "dispatch/thread_mark.h"
#include "trace/per_thread.h"
#include "trace/spelling.h"
#include "trace/switchboard.h"

namespace simple_trace::dispatch {
namespace {

constexpr size_t kMaxErrorLength = 1000;

struct ThreadCalls {
  Operators operators;
  Describer describer;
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
    top->nested_error.clear();
    if (top->lane) top->lane->end();
    top->lane = nullptr;
    top = top->parent;
    if (--depth == 0) operators.release_outdated();
  }
};

int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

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
  message = trimmed(message);
  return std::string(prefix(message.substr(0, message.find('\n')), kMaxErrorLength));
}

void describe_call(ThreadCalls& thread, Frame& frame, c10::ArrayRef<c10::IValue> arguments) {
  const Schema& schema = *frame.serving.schema;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (frame.shown) thread.describer.add(frame.call.arguments, arguments[i], &schema.arguments[i]);
    if (schema.arguments[i].written) frame.written.emplace_back(i, arguments[i]);
  }
}

// Runs `fill` and the step-out, and pops the frame whatever happens.
template <class Fill>
void finish(Frame& frame, const Fill& fill) {
  ThreadCalls& thread = *per_thread<ThreadCalls>();
  if (frame.lane) {
    try {
      if (frame.lane->session().details.timing)
        frame.call.duration_ns = now_ns() - frame.started_ns;
      fill(thread);
      if (frame.shown) frame.lane->step_out(frame.call);
    } catch (const std::exception& failure) {
      stop_after_failure(frame.lane->session(), failure.what());
    }
  }
  thread.pop();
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
  auto* thread = per_thread<ThreadCalls>();
  if (thread == nullptr) return nullptr;
  if (Lane::muted() || (thread->top != nullptr && !thread->top->lane)) {
    thread->result_figures.forget_readings();
    return nullptr;
  }
  Frame& frame = thread->push();
  std::shared_ptr<Lane> lane = Lane::current();
  if (!lane || fake_mode_is_active(keys)) return &frame;
  try {
    const Session& session = lane->session();
    frame.serving = thread->operators.find(op, keys, arguments);
    frame.shown = lane->begin(*frame.serving.op, frame.call);
    frame.lane = lane;
    const Frame* parent = frame.parent;
    frame.inside_kernel =
        parent != nullptr &&
        (parent->inside_kernel ||
         (parent->serving.schema->is_aten && !parent->call.op->is(Op::kDelegates | Op::kView)));
    frame.accelerator = accelerator_of(frame.serving, arguments);
    note_cpu_fallback(frame);
    if (session.details.shapes) describe_call(*thread, frame, arguments);
    if (session.details.figures.any()) thread->result_figures.begin(frame);
    if (frame.shown) lane->call_into(frame.call);
    if (session.details.timing) frame.started_ns = now_ns();
    return &frame;
  } catch (const std::exception& failure) {
    thread->pop();
    stop_after_failure(lane->session(), failure.what());
    return nullptr;
  }
}

void wait_if_asked(const Frame& frame) {
  if (frame.lane && frame.lane->session().options.sync && frame.accelerator) {
    wait_for_stream(*frame.accelerator);
  }
}

void leave(Frame& frame, c10::ArrayRef<c10::IValue> results) {
  finish(frame, [&](ThreadCalls& thread) {
    const Details& details = frame.lane->session().details;
    if (!details.shapes) return;
    const auto& described = thread.describer.add_results(frame, results);
    if (details.figures.any()) thread.result_figures.fill(frame, described, details.figures);
  });
}

void leave_raising(Frame& frame, const std::exception_ptr& exception) {
  finish(frame, [&](ThreadCalls& thread) {
    thread.result_figures.forget_readings();
    frame.call.raised = true;
    // The net cannot see the exception, but it usually came through the fallback from a nested op.
    frame.call.error = exception ? first_line_of(exception) : frame.nested_error;
    if (frame.parent != nullptr) frame.parent->nested_error = frame.call.error;
  });
}

}  // namespace simple_trace::dispatch
