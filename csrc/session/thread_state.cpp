#include "session/thread_state.h"

#include <unistd.h>

#include <algorithm>

#include "base/messages.h"
#include "recording/write/recorder.h"
#include "session/hooks.h"
#include "session/session_stack.h"
#include "session/thread_names.h"

namespace simple_trace {

ThreadSink::ThreadSink(std::shared_ptr<Session> session, const ThreadId& thread,
                       std::shared_ptr<Position> position)
    : session_(std::move(session)),
      thread_(thread),
      position_(std::move(position)),
      filter_(session_->globs) {}

// A consumer's own destructor would be too late, because Session::flush() cannot wait for that.
ThreadSink::~ThreadSink() {
  try {
    for (const Session::Receiver& receiver : receivers_)
      session_->with_row(receiver.row, [&] { receiver.consumer->end_thread(); });
  } catch (const std::exception& failure) {
    // A session that has failed has already said so.
    if (session_->failed) return;
    report_later("a thread's last statistics could not be written", failure.what());
    session_->note_stop("tracing", failure.what(), /*stops_recording=*/true);
  }
}

void ThreadSink::open() {
  if (session_->needs.explanations) thread_.name = named_thread().name;
  const std::lock_guard lock(process::mutex());
  receivers_ = session_->open(thread_);
  if (session_->plan->takes_digests && !receivers_.empty())
    only_recorder_ = dynamic_cast<recording::Recorder*>(receivers_.front().consumer.get());
  dump_store_ = session_->store();
  wants_every_call_ = !std::ranges::all_of(receivers_, &Session::Receiver::is_filtered);
  if (session_->needs.crashes) crash_watch_.emplace(receivers_, thread_.tid);
  opened_ = true;
}

template <class Tell>
[[gnu::always_inline]] inline void ThreadSink::tell(const Tell& tell_one) {
  if (!usable()) return;
  for (const Session::Receiver& receiver : receivers_)
    session_->with_row(receiver.row, [&] { tell_one(*receiver.consumer, receiver.is_filtered); });
}

void ThreadSink::call_into(const Call& call) {
  tell([&](Consumer& consumer, bool is_filtered) {
    if (!is_filtered || shows(call)) consumer.call_into(call);
  });
}

void ThreadSink::step_out(const Call& call) {
  tell([&](Consumer& consumer, bool is_filtered) {
    if (!is_filtered || shows(call)) consumer.step_out(call);
  });
}

bool ThreadSink::call_into(Call& call, const Digest& arguments, bool is_described) {
  return !usable() || only_recorder_->call_into(call, arguments, is_described);
}

bool ThreadSink::step_out(const Call& call, const Digest& results, bool is_described) {
  return !usable() || only_recorder_->step_out(call, results, is_described);
}

void ThreadSink::note_training_event(TrainingEvent& event) {
  event.at.thread = thread_;
  tell([&](Consumer& consumer, bool /*is_filtered*/) { consumer.note_training_event(event); });
}

void ThreadSink::note_untraced(uint64_t storage) {
  constexpr size_t kMostListed = 256;
  const auto place = std::ranges::lower_bound(untraced_, storage);
  if (place == untraced_.end() || *place != storage) untraced_.insert(place, storage);
  if (!wants_untraced() || untraced_.size() > kMostListed) untraced_ = {Call::kAnyStorage};
}

std::optional<FindingError> ThreadSink::take_error() {
  for (const Session::Receiver& receiver : receivers_) {
    if (auto error = receiver.consumer->take_error()) return error;
  }
  return std::nullopt;
}

std::optional<std::string> ThreadSink::take_stop() {
  if (!usable()) return std::nullopt;
  for (const Session::Receiver& receiver : receivers_) {
    if (auto stop = receiver.consumer->take_stop(thread_)) return stop;
  }
  return std::nullopt;
}

void ThreadSink::catch_up() {
  tell([](Consumer& consumer, bool /*is_filtered*/) { consumer.catch_up(); });
}

constinit thread_local ThreadState* ThreadState::current_ = nullptr;

ThreadState* ThreadState::make_current() {
  // This has no destructor, so it can still be read after `owner` is gone.
  static thread_local bool was_made = false;
  if (std::exchange(was_made, true)) return nullptr;
  static thread_local struct Owner {
    ThreadState state;
    ~Owner() { current_ = nullptr; }
  } owner;
  return current_ = &owner.state;
}

void ThreadState::refresh() {
  // It outlives the lock, because closing a sink takes its consumers' locks, which come first.
  std::vector<std::shared_ptr<ThreadSink>> unwanted;
  const std::lock_guard lock(process::mutex());
  generation_ = process::generation;
  if (std::exchange(forks_, process::forks) != process::forks) {
    positions_.clear();
    tid_ = process::tid();
  }
  const SessionStack& stack = SessionStack::get();
  depends_on_tags_ = stack.any_for_one_thread();
  const std::vector<uint64_t> carried = depends_on_tags_ ? tags() : std::vector<uint64_t>();
  newest_tag_ = carried.empty() ? 0 : carried.back();
  const Sessions sessions = stack.for_thread(carried);
  const ThreadId thread{process::pid(), tid_, process::rank()};
  const auto is_wanted = [&](const Session& one) {
    return !one.ended && !one.failed && one.signal.on() && !one.is_idle &&
           includes_rank(one.options, thread.rank);
  };
  sink_ = nullptr;
  layers_.clear();
  for (auto& sink : sinks_) {
    if (sink->thread() != thread || !is_wanted(sink->session()))
      unwanted.push_back(std::move(sink));
  }
  std::erase(sinks_, nullptr);
  for (const auto& session : sessions) {
    if (!is_wanted(*session)) continue;
    layers_.push_back(sink_to(session, thread));
    layers_.back()->is_outer = session != sessions.back();
  }
  for (const auto& sink : sinks_) {
    if (std::ranges::count(layers_, sink) == 0) sink->note_untraced(Call::kAnyStorage);
  }
  if (layer_ < layers_.size()) sink_ = layers_[layer_];
}

std::shared_ptr<ThreadSink> ThreadState::sink_to(const std::shared_ptr<Session>& session,
                                                 const ThreadId& thread) {
  for (const auto& sink : sinks_) {
    if (&sink->session() == session.get()) return sink;
  }
  sweeper_.make_room(positions_, [](const auto& entry) { return entry.second.in.expired(); });
  Progress& progress = positions_[session->destination.get()];
  if (progress.in.expired())
    progress = {session->destination, std::make_shared<ThreadSink::Position>()};
  // Two sessions on one console would otherwise count each call twice.
  const bool is_counted = std::ranges::any_of(
      layers_, [&](const auto& outer) { return &outer->position() == progress.position.get(); });
  return sinks_.emplace_back(std::make_shared<ThreadSink>(
      session, thread,
      is_counted ? std::make_shared<ThreadSink::Position>(
                       ThreadSink::Position{progress.position->next_index})
                 : progress.position));
}

void ThreadState::switch_layer(size_t layer) {
  if (layer == layer_) return;
  parts_of_layers_.resize(std::max({parts_of_layers_.size(), layer + 1, layer_ + 1}));
  for (const size_t which : {layer_, layer})
    std::ranges::swap_ranges(parts_of_layers_[which], std::span(parts_).first(kSlotsOfLayer));
  layer_ = layer;
  sink_ = layer < layers_.size() ? layers_[layer] : nullptr;
}

void ThreadState::drop_sinks() {
  drop_sinks_of_ended_sessions();
  sinks_.clear();
}

void ThreadState::drop_sinks_of_ended_sessions() {
  sink_ = nullptr;
  generation_ = 0;
  layers_.clear();
  std::erase_if(sinks_,
                [](const auto& sink) { return sink->session().ended || sink->session().failed; });
}

uint64_t ThreadState::tag() {
  static std::atomic<uint64_t> made_without_torch{0};
  if (const DispatchHooks* hooks = dispatch_hooks) return hooks->tag_thread();
  return own_tag != 0 ? own_tag : own_tag = ++made_without_torch;
}

std::vector<uint64_t> ThreadState::tags() {
  if (const DispatchHooks* hooks = dispatch_hooks) return hooks->thread_tags();
  ThreadState* thread = current();
  return thread != nullptr ? std::vector{thread->tag()} : std::vector<uint64_t>();
}

void ThreadState::mute(bool by_user) {
  users_mutes_ += by_user ? 1 : 0;
  if (const DispatchHooks* hooks = dispatch_hooks; ++mutes_ == 1 && hooks != nullptr)
    hooks->mute_launched_work(true);
}

void ThreadState::unmute(bool by_user) {
  // A Python generator may end its no_trace() block on another thread than the one it began on.
  if ((by_user ? users_mutes_ : mutes_) == 0) return;
  users_mutes_ -= by_user ? 1 : 0;
  if (const DispatchHooks* hooks = dispatch_hooks; --mutes_ == 0 && hooks != nullptr)
    hooks->mute_launched_work(false);
}

void mute_this_thread(bool by_user) {
  if (ThreadState* thread = ThreadState::current()) thread->mute(by_user);
}

void unmute_this_thread(bool by_user) {
  if (ThreadState* thread = ThreadState::current()) thread->unmute(by_user);
}

NoTraceGuard::NoTraceGuard() {
  mute_this_thread(/*by_user=*/true);
}

NoTraceGuard::~NoTraceGuard() {
  unmute_this_thread(/*by_user=*/true);
}

}  // namespace simple_trace
