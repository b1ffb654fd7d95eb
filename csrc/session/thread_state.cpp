#include "session/thread_state.h"

#include <unistd.h>

#include <mutex>
#include <unordered_map>
#include <utility>

#include "analysis/live.h"
#include "base/sweep.h"
#include "session/hooks.h"
#include "session/switches.h"

namespace simple_trace {
namespace {

thread_local int living_no_trace_guards = 0;

struct ThreadLanes {
  uint64_t generation = 0;
  std::shared_ptr<Lane> lane;
  uint32_t forks = 0;
  struct Progress {
    std::weak_ptr<Destination> in;
    std::shared_ptr<Lane::Position> position;
  };
  std::unordered_map<const Destination*, Progress> positions;
  Sweeper sweeper;

  // A sink's destructor would do this too, but Session::flush() could not wait for that.
  ~ThreadLanes() {
    try {
      if (lane) lane->flush();
    } catch (const std::exception& failure) {
      stop_after_failure(lane->session(), failure.what());
    }
  }

  void refresh() {
    const std::lock_guard lock(process::mutex());
    generation = process::generation;
    if (std::exchange(forks, process::forks) != process::forks) positions.clear();
    std::shared_ptr<Session> session = active_session();
    const ThreadId thread{getpid(), gettid(), process::rank()};
    if (!session || !session->signal.on() || session->resting ||
        !includes_rank(session->options, thread.rank)) {
      lane = nullptr;
    } else if (!lane || &lane->session() != session.get() || lane->thread() != thread) {
      sweeper.make_room(positions, [](const auto& entry) { return entry.second.in.expired(); });
      Progress& progress = positions[session->destination.get()];
      if (progress.in.expired())
        progress = {session->destination, std::make_shared<Lane::Position>()};
      lane = std::make_shared<Lane>(std::move(session), thread, progress.position);
    }
  }
};

}  // namespace

NoTraceGuard::NoTraceGuard() {
  if (const Capture* hooks = capture; ++living_no_trace_guards == 1 && hooks != nullptr)
    hooks->mute_launched_work(true);
}

NoTraceGuard::~NoTraceGuard() {
  if (const Capture* hooks = capture; --living_no_trace_guards == 0 && hooks != nullptr)
    hooks->mute_launched_work(false);
}

bool Lane::muted() {
  return living_no_trace_guards > 0;
}

const std::shared_ptr<Lane>& Lane::current() {
  auto* lanes = per_thread<ThreadLanes>();
  if (lanes == nullptr) [[unlikely]] {
    static const auto& none = *new std::shared_ptr<Lane>;
    return none;
  }
  if (lanes->generation != process::generation.load(std::memory_order_acquire)) lanes->refresh();
  return lanes->lane;
}

void Lane::release_stale() {
  auto* lanes = per_thread<ThreadLanes>();
  if (lanes != nullptr && lanes->lane && lanes->lane->session_ != active_session()) release();
}

void Lane::release() {
  auto* lanes = per_thread<ThreadLanes>();
  if (lanes == nullptr) return;
  lanes->lane = nullptr;
  lanes->generation = 0;
}

Lane::Lane(std::shared_ptr<Session> session, const ThreadId& thread,
           std::shared_ptr<Position> position)
    : session_(std::move(session)),
      thread_(thread),
      position_(std::move(position)),
      filter_(session_->globs) {}

bool Lane::begin(const Op& op, Call& call) {
  if (!opened_) [[unlikely]] {
    const std::lock_guard lock(process::mutex());
    sinks_ = session_->open(thread_);
    opened_ = true;
  }
  call.op = &op;
  call.thread = thread_;
  call.index = position_->next_index++;
  call.depth = position_->depth++;
  call.clear();
  return sinks_.nan_watch || filter_.shows(call);
}

void Lane::call_into(const Call& call) {
  if (!usable()) return;
  if (sinks_.output && filter_.shows(call)) sinks_.output->call_into(call);
  if (sinks_.nan_watch) sinks_.nan_watch->call_into(call);
}

void Lane::step_out(const Call& call) {
  if (!usable()) return;
  if (sinks_.output && filter_.shows(call)) sinks_.output->step_out(call);
  if (sinks_.nan_watch) sinks_.nan_watch->step_out(call);
}

void Lane::flush() {
  if (usable() && sinks_.output) sinks_.output->flush();
}

}  // namespace simple_trace
