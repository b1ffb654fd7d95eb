#include "session/thread_state.h"

#include <unistd.h>

#include <algorithm>

#include "base/messages.h"
#include "session/decisions.h"
#include "session/hooks.h"
#include "session/thread_names.h"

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
    if (session_->needs.explanations) thread_.name = named_thread().name;
    const std::lock_guard lock(process::mutex());
    receivers_ = session_->open(thread_);
    evidence_ = session_->store();
    wants_every_call_ = !std::ranges::all_of(receivers_, &Session::Receiver::is_filtered);
    if (session_->needs.crashes) crash_watch_.emplace(receivers_, thread_.tid);
    opened_ = true;
  }
  call.op = &op;
  call.thread = thread_;
  call.index = position_->next_index++;
  call.depth = position_->depth++;
  call.clear();
  if (crash_watch_) crash_watch_->begin(call);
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

void Lane::note_sighting(Sighting& sighting) {
  if (!usable()) return;
  sighting.at.thread = thread_;
  for (const Session::Receiver& receiver : receivers_) receiver.consumer->note_sighting(sighting);
}

std::optional<Alarm> Lane::take_error() {
  for (const Session::Receiver& receiver : receivers_) {
    if (auto error = receiver.consumer->take_error()) return error;
  }
  return std::nullopt;
}

std::optional<std::string> Lane::take_stop() {
  if (!usable()) return std::nullopt;
  for (const Session::Receiver& receiver : receivers_) {
    if (auto stop = receiver.consumer->take_stop(thread_)) return stop;
  }
  return std::nullopt;
}

void Lane::catch_up() {
  for (const Session::Receiver& receiver : receivers_) receiver.consumer->catch_up();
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
  if (std::exchange(forks_, process::forks) != process::forks) {
    positions_.clear();
    tid_ = process::tid();
  }
  const Decisions& decisions = Decisions::get();
  depends_on_marks_ = decisions.any_for_one_thread();
  const std::vector<uint64_t> carried = depends_on_marks_ ? marks() : std::vector<uint64_t>();
  newest_mark_ = carried.empty() ? 0 : carried.back();
  std::shared_ptr<Session> session = decisions.for_thread(carried);
  const ThreadId thread{process::pid(), tid_, process::rank()};
  const auto is_wanted = [&](const Session& one) {
    return !one.ended && !one.failed && one.signal.on() && !one.resting &&
           includes_rank(one.options, thread.rank);
  };
  lane_ = nullptr;
  std::erase_if(lanes_, [&](const auto& lane) {
    return lane->thread() != thread || !is_wanted(lane->session());
  });
  if (!session || !is_wanted(*session)) return;
  for (const auto& lane : lanes_) {
    if (&lane->session() == session.get()) lane_ = lane;
  }
  if (lane_) return;
  sweeper_.make_room(positions_, [](const auto& entry) { return entry.second.in.expired(); });
  Progress& progress = positions_[session->destination.get()];
  if (progress.in.expired()) progress = {session->destination, std::make_shared<Lane::Position>()};
  lane_ =
      lanes_.emplace_back(std::make_shared<Lane>(std::move(session), thread, progress.position));
}

void ThreadState::drop_lanes() {
  lane_ = nullptr;
  lanes_.clear();
  generation_ = 0;
}

void ThreadState::drop_lanes_of_ended_sessions() {
  lane_ = nullptr;
  generation_ = 0;
  std::erase_if(lanes_,
                [](const auto& lane) { return lane->session().ended || lane->session().failed; });
}

uint64_t ThreadState::mark() {
  static std::atomic<uint64_t> made_without_torch{0};
  if (const Capture* hooks = capture) return hooks->mark_thread();
  return this_thread_mark != 0 ? this_thread_mark : this_thread_mark = ++made_without_torch;
}

std::vector<uint64_t> ThreadState::marks() {
  if (const Capture* hooks = capture) return hooks->thread_marks();
  ThreadState* thread = current();
  return thread != nullptr ? std::vector{thread->mark()} : std::vector<uint64_t>();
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
