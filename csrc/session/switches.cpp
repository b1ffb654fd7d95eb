#include "session/switches.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "base/messages.h"
#include "base/text.h"
#include "evidence/named_calls.h"
#include "session/decisions.h"
#include "session/destination.h"
#include "session/hooks.h"
#include "session/options.h"
#include "session/thread_state.h"

namespace simple_trace {
namespace {

constexpr uint64_t kPlainSwitch = 0;  // the id that enable and disable share

using Sessions = std::vector<std::shared_ptr<Session>>;

// Tells the threads and the dispatch layer what is wanted now. Call it under process::mutex().
void apply_decisions() {
  ++process::generation;
  const Sessions sessions = Decisions::get().in_effect();
  bool intercepts = false;
  for (const auto& session : sessions) {
    session->resting = session->may_rest();
    intercepts |= !session->resting;
  }
  if (const Capture* hooks = capture) hooks->set_active(!sessions.empty(), intercepts);
}

// Drops the decision `id`, and adds `next` if there is one.
void decide(uint64_t id, std::optional<Decisions::Decision> next = std::nullopt) {
  std::shared_ptr<Session> ended;
  std::string failure;
  {
    const std::lock_guard lock(process::mutex());
    ended = Decisions::get().drop(id);
    if (next) Decisions::get().add(*next);
    try {
      apply_decisions();
    } catch (const std::exception& error) {
      failure = error.what();
    }
  }
  if (const auto session = failure.empty() ? nullptr : active_session())
    stop_after_failure(*session, failure);
  if (ThreadState* thread = ThreadState::current()) thread->drop_lanes_of_ended_sessions();
  if (ended) ended->report_unmatched();
}

template <class Work>
void with_session(const std::shared_ptr<Session>& session, const Work& work) {
  try {
    if (session) work(*session);
  } catch (const std::exception& failure) {
    stop_after_failure(*session, failure.what());
  }
  report_queued();
}

Sessions sessions_in_effect() {
  const std::lock_guard lock(process::mutex());
  return Decisions::get().in_effect();
}

Sessions living_sessions() {
  const std::lock_guard lock(process::mutex());
  return Decisions::get().living();
}

// For a session that is about to end, or to be overridden.
void leave(const std::shared_ptr<Session>& session) {
  with_session(session, [&](Session& left) {
    if (left.needs.survivors && std::ranges::count(sessions_in_effect(), session) > 0)
      left.note_survivors(living_sessions());
    left.flush();
  });
}

uint64_t mark_for(const std::shared_ptr<Session>& session) {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return 0;
  return session && session->options.this_thread ? thread->mark() : thread->this_thread_mark;
}

void add_decision(uint64_t id, const std::shared_ptr<Session>& session) {
  const Decisions::Decision next{id, session, mark_for(session)};
  const std::shared_ptr<Session> own = active_session();
  const std::shared_ptr<Session> shared = process_wide_session();
  if (own != shared) leave(own);
  if (!next.is_for_one_thread()) leave(shared);
  if (id == kPlainSwitch) leave(session_of_guard(id));
  if (session) forget_reported();
  decide(id, next);
}

uint64_t new_decision_id() {
  static std::atomic<uint64_t> last{kPlainSwitch};
  return ++last;
}

}  // namespace

std::shared_ptr<Session> active_session() {
  const std::lock_guard lock(process::mutex());
  const Decisions& decisions = Decisions::get();
  return decisions.any_for_one_thread() ? decisions.for_thread(ThreadState::marks())
                                        : decisions.for_process();
}

std::shared_ptr<Session> process_wide_session() {
  const std::lock_guard lock(process::mutex());
  return Decisions::get().for_process();
}

bool traces_any_thread() {
  return !sessions_in_effect().empty();
}

void stop_after_failure(Session& session, std::string_view reason) {
  if (session.failed.exchange(true)) return;
  decide(new_decision_id());
  report(fmt::format("tracing stopped: {}", first_line(reason)));
}

void rest_or_wake() {
  const std::lock_guard lock(process::mutex());
  const auto changes = [](const auto& session) { return session->resting != session->may_rest(); };
  if (std::ranges::any_of(Decisions::get().in_effect(), changes)) apply_decisions();
}

void flush_active_session() {
  with_session(active_session(), [](Session& session) { session.flush(); });
}

void flush_all_sessions() {
  for (const auto& each : sessions_in_effect())
    with_session(each, [](Session& session) { session.flush(); });
}

void note_ending(Ending ending, const PythonStack& stack) {
  with_session(active_session(), [&](Session& session) {
    if (!session.needs.explanations) return;
    const bool updates = stack.in_optimizer && stack.site->module.empty();
    ending.raising.op = &Op::intern(Symbol(kRaiseOp), Symbol("Python"), 0);
    ending.raising.where = {
        .phase = stack.in_backward ? Phase::Backward
                 : updates         ? Phase::Optimizer
                                   : Phase::Forward,
        // The exception has ended the optimizer's step on its way out.
        .step = stack.in_optimizer ? session.steps->of_last_update() : session.steps->current(),
        .site = stack.site,
        .counting = session.steps->counting()};
    if (const Capture* hooks = capture) hooks->add_failed_node(ending);
    session.note_ending(std::move(ending));
  });
}

void start_afresh() {
  with_session(active_session(), [](Session& session) {
    for (const auto& consumer : session.consumers()) consumer->start_afresh();
  });
}

void finish_tracing() {
  for (const auto& session : sessions_in_effect()) leave(session);
  report_queued();
  for (const auto& session : living_sessions()) session->report_unmatched();
  for (const std::string& complaint : evidence::take_unmet_calls()) report(complaint);
}

void exit_at_once(int status) {
  // A watchdog that exits because a device hangs must not wait for that device.
  if (status == 0) {
    finish_tracing();
    if (ThreadState* thread = ThreadState::current()) thread->drop_lanes();
  }
  Destination::note_exit(status);
}

void join_job(int rank, int ranks) {
  process::join(rank, ranks);
  Destination::follow_rank();
  rest_or_wake();
}

void enable_simple_trace(const Options& options) {
  enable(options);
}

void enable(const Settings& options) {
  add_decision(kPlainSwitch, std::make_shared<Session>(options));
}

void disable_simple_trace() {
  add_decision(kPlainSwitch, nullptr);
}

bool using_simple_trace() {
  const auto session = active_session();
  return session && session->signal.on();
}

uint64_t begin_guard(const std::shared_ptr<Session>& session) {
  const uint64_t id = new_decision_id();
  add_decision(id, session);
  return id;
}

void end_guard(uint64_t id) {
  leave(session_of_guard(id));
  decide(id);
}

std::shared_ptr<Session> session_of_guard(uint64_t id) {
  const std::lock_guard lock(process::mutex());
  return Decisions::get().session_of(id);
}

TraceGuard::TraceGuard(const Options& options)
    : id_(begin_guard(std::make_shared<Session>(options))) {}

TraceGuard::~TraceGuard() {
  end_guard(id_);
}

std::optional<Settings> options_from_environment() {
  static std::atomic<bool> obeyed{false};
  if (obeyed.exchange(true)) return std::nullopt;
  const char* text = std::getenv("SIMPLE_TRACE");
  if (text == nullptr || trimmed(text).empty()) {
    const char* ipex = std::getenv("IPEX_SIMPLE_TRACE");
    const bool on = ipex != nullptr && parse_switch(ipex).value_or(false);
    return on ? std::optional(Settings{}) : std::nullopt;
  }
  try {
    const Request request = parse_request(text);
    if (request.help) report(options_help());
    return request.options;
  } catch (const std::exception& error) {
    report(fmt::format("not tracing: {}", error.what()));
    return std::nullopt;
  }
}

void enable_or_report(const Settings& options) {
  try {
    enable(options);
  } catch (const std::exception& error) {
    report(fmt::format("not tracing: {}", error.what()));
  }
}

}  // namespace simple_trace
