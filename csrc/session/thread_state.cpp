#include "session/thread_state.h"

#include <unistd.h>

#include <algorithm>

#include "base/messages.h"
#include "session/hooks.h"
#include "session/switches.h"

namespace simple_trace {

Lane::Lane(std::shared_ptr<Session> session, const ThreadId& thread,
           std::shared_ptr<Position> position)
    : session_(std::move(session)),
      thread_(thread),
      position_(std::move(position)),
      filter_(session_->globs) {}

// A consumer's own destructor would be too late, because Session::flush() cannot wait for that.
Lane::~Lane() {
  for (const Session::Receiver& receiver : receivers_) {
    try {
      receiver.consumer->end_thread();
    } catch (const std::exception& failure) {
      // The caller may hold a lock, and a session that has failed has already said so.
      if (!session_->failed)
        report_later("a thread's last figures could not be written", failure.what());
    }
  }
}

bool Lane::begin(const Op& op, Call& call) {
  if (!opened_) [[unlikely]] {
    const std::lock_guard lock(process::mutex());
    receivers_ = session_->open(thread_);
    wants_every_call_ = !std::ranges::all_of(receivers_, &Session::Receiver::is_filtered);
    opened_ = true;
  }
  call.op = &op;
  call.thread = thread_;
  call.index = position_->next_index++;
  call.depth = position_->depth++;
  call.clear();
  return wants_every_call_ || filter_.shows(call);
}

void Lane::call_into(const Call& call) {
  if (!usable()) return;
  for (const auto& [consumer, is_filtered] : receivers_) {
    if (!is_filtered || filter_.shows(call)) consumer->call_into(call);
  }
}

void Lane::step_out(const Call& call) {
  if (!usable()) return;
  for (const auto& [consumer, is_filtered] : receivers_) {
    if (!is_filtered || filter_.shows(call)) consumer->step_out(call);
  }
}

std::optional<std::string> Lane::take_error() {
  for (const Session::Receiver& receiver : receivers_) {
    if (auto error = receiver.consumer->take_error()) return error;
  }
  return std::nullopt;
}

ThreadState* ThreadState::current() {
  // This has no destructor, so it is quick to reach and can still be read after `owner` is gone.
  static thread_local struct {
    ThreadState* state;
    bool was_made;
  } local;
  if (!local.was_made) [[unlikely]] {
    static thread_local struct Owner {
      ThreadState state;
      ~Owner() { local.state = nullptr; }
    } owner;
    local = {&owner.state, true};
  }
  return local.state;
}

void ThreadState::refresh() {
  const std::lock_guard lock(process::mutex());
  generation_ = process::generation;
  if (std::exchange(forks_, process::forks) != process::forks) positions_.clear();
  std::shared_ptr<Session> session = active_session();
  const ThreadId thread{getpid(), gettid(), process::rank()};
  if (!session || !session->signal.on() || session->resting ||
      !includes_rank(session->options, thread.rank)) {
    lane_ = nullptr;
  } else if (!lane_ || &lane_->session() != session.get() || lane_->thread() != thread) {
    sweeper_.make_room(positions_, [](const auto& entry) { return entry.second.in.expired(); });
    Progress& progress = positions_[session->destination.get()];
    if (progress.in.expired())
      progress = {session->destination, std::make_shared<Lane::Position>()};
    lane_ = std::make_shared<Lane>(std::move(session), thread, progress.position);
  }
}

void ThreadState::drop_lane() {
  lane_ = nullptr;
  generation_ = 0;
}

void ThreadState::drop_lane_of_ended_session() {
  if (lane_ && &lane_->session() != active_session().get()) drop_lane();
}

void ThreadState::mute() {
  if (const Capture* hooks = capture; ++mutes_ == 1 && hooks != nullptr)
    hooks->mute_launched_work(true);
}

void ThreadState::unmute() {
  // A Python generator may end its no_trace() block on another thread than the one it began on.
  if (mutes_ == 0) return;
  if (const Capture* hooks = capture; --mutes_ == 0 && hooks != nullptr)
    hooks->mute_launched_work(false);
}

NoTraceGuard::NoTraceGuard() {
  if (ThreadState* thread = ThreadState::current()) thread->mute();
}

NoTraceGuard::~NoTraceGuard() {
  if (ThreadState* thread = ThreadState::current()) thread->unmute();
}

}  // namespace simple_trace
