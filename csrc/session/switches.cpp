#include "session/switches.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <mutex>
#include <vector>

#include "base/messages.h"
#include "base/text.h"
#include "dump/named_calls.h"
#include "session/destination.h"
#include "session/hooks.h"
#include "session/options.h"
#include "session/tasks.h"
#include "session/thread_state.h"

namespace simple_trace {
namespace {

constexpr uint64_t kPlainSwitch = 0;  // the id that enable and disable share

// Tells the threads and the capture layer what is wanted now. Call it under process::mutex().
void apply_stack() {
  ++process::generation;
  const Sessions sessions = SessionStack::get().in_effect();
  const bool pauses_rules =
      std::ranges::any_of(sessions, [](const auto& one) { return one->options.is_exclusive; });
  bool intercepts = false;
  bool counts_scratch = false;
  for (const auto& session : sessions) {
    session->is_idle = session->may_idle();
    intercepts |= !session->is_idle;
    counts_scratch |= session->needs.details.scratch;
    if (session->plan->has_rules && !session->is_idle && !pauses_rules)
      ++session->switches_survived;
  }
  if (const DispatchHooks* hooks = dispatch_hooks)
    hooks->set_active(!sessions.empty(), intercepts, counts_scratch);
}

// `change` returns the session that it has ended, if any.
template <class Change>
void change_stack(const Change& change) {
  std::shared_ptr<Session> ended;
  std::string failure;
  {
    const std::lock_guard lock(process::mutex());
    ended = change(SessionStack::get());
    const auto shares_output = [&](const auto& other) {
      return other->destination == ended->destination;
    };
    if (ended && ended->destination->awaits_first_op() && !ended->failed &&
        std::ranges::none_of(SessionStack::get().living(), shares_output)) {
      ended->destination->note_end();
    }
    try {
      apply_stack();
    } catch (const std::exception& error) {
      failure = error.what();
    }
  }
  for (const auto& session : failure.empty() ? Sessions() : active_sessions())
    stop_after_failure(*session, failure);
  if (ThreadState* thread = ThreadState::current()) thread->drop_sinks_of_ended_sessions();
  if (ended) ended->report_unmatched();
}

template <class Work>
void with_session(const std::shared_ptr<Session>& session, const Work& work) {
  try {
    if (session && !session->failed) work(*session);
  } catch (const std::exception& failure) {
    stop_after_failure(*session, failure.what());
  }
  report_queued();
}

Sessions sessions_in_effect() {
  const std::lock_guard lock(process::mutex());
  return SessionStack::get().in_effect();
}

Sessions living_sessions() {
  const std::lock_guard lock(process::mutex());
  return SessionStack::get().living();
}

void note_live_storages_of(Session& session) {
  const auto is_it = [&](const auto& other) { return other.get() == &session; };
  if (session.needs.details.stats.sketch && std::ranges::any_of(sessions_in_effect(), is_it))
    session.note_live_storages(living_sessions());
}

// For a session that is about to end, or to be overridden.
void leave(const std::shared_ptr<Session>& session) {
  with_session(session, [](Session& left) {
    note_live_storages_of(left);
    left.flush();
  });
}

// Leaves the sessions that `next` is about to switch off, unless it replaces them altogether.
void override_with(const SessionEntry& next) {
  Sessions current = active_sessions();
  for (auto& shared : next.is_for_one_thread() ? Sessions() : process_wide_sessions()) {
    if (std::ranges::count(current, shared) == 0) current.push_back(std::move(shared));
  }
  const std::shared_ptr<Session> replaced = session_of_guard(next.id);
  for (const auto& outer : current) {
    const bool shares_file = next.session && writes_to_file(outer->options) &&
                             outer->destination == next.session->destination;
    const bool stays_on = outer->plan->has_rules && next.session &&
                          !next.session->options.is_exclusive &&
                          (!shares_file || outer->options == next.session->options);
    if (outer == replaced || stays_on) continue;
    if (!shares_file && is_recording(outer->options)) {
      Coverage left_out;
      left_out.skip("an inner block or a later switch took over for a part of the run");
      outer->add_to_coverage(left_out);
    }
    if (outer->options.this_thread || !next.is_for_one_thread()) leave(outer);
  }
}

// A file can take the calls of only one session, so a new one for the file of an outer one takes
// over its rules instead of running beside it.
std::shared_ptr<Session> make_session(Settings options, uint64_t id) {
  listen_to_process_coverage([] {
    for (const auto& session : SessionStack::get().living())
      session->add_to_coverage(process_coverage());
  });
  auto session = std::make_shared<Session>(options);
  for (const auto& outer : writes_to_file(session->options) ? active_sessions() : Sessions()) {
    const Settings& theirs = outer->options;
    if (!outer->plan->has_rules || outer->destination != session->destination ||
        theirs == session->options || outer == session_of_guard(id)) {
      continue;
    }
    for (const auto rule : {&Options::check, &Options::nan, &Options::dump}) {
      if (!(theirs.*rule).empty() &&
          ((options.*rule).empty() || (theirs.*rule).starts_with("raise")))
        options.*rule = theirs.*rule;
    }
    options.ignore.insert(options.ignore.end(), theirs.ignore.begin(), theirs.ignore.end());
    return std::make_shared<Session>(options);
  }
  return session;
}

uint64_t tag_for(const std::shared_ptr<Session>& session) {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return 0;
  return session && session->options.this_thread ? thread->tag() : thread->own_tag;
}

void push_entry(uint64_t id, const std::shared_ptr<Session>& session) {
  const SessionEntry next{id, session, tag_for(session)};
  override_with(next);
  if (id == kPlainSwitch) leave(session_of_guard(id));
  if (session) forget_reported();
  change_stack([&](SessionStack& stack) {
    std::shared_ptr<Session> ended = stack.drop(id);
    stack.push(next);
    return ended;
  });
}

uint64_t new_guard_id() {
  static std::atomic<uint64_t> last{kPlainSwitch};
  return ++last;
}

}  // namespace

Sessions active_sessions() {
  if (ThreadState* thread = ThreadState::current()) follow_task(*thread);
  const std::lock_guard lock(process::mutex());
  const SessionStack& stack = SessionStack::get();
  return stack.for_thread(stack.any_for_one_thread() ? ThreadState::tags()
                                                     : std::vector<uint64_t>());
}

Sessions process_wide_sessions() {
  const std::lock_guard lock(process::mutex());
  return SessionStack::get().for_thread({});
}

bool traces_any_thread() {
  return !sessions_in_effect().empty();
}

void stop_after_failure(Session& session, std::string_view reason) {
  if (session.failed.exchange(true)) return;
  session.note_stop("tracing", reason, /*stops_recording=*/true);
  change_stack([](SessionStack& /*unchanged*/) { return nullptr; });
  report(fmt::format("tracing stopped: {}", first_line(reason)));
}

void update_idle_sessions() {
  const std::lock_guard lock(process::mutex());
  const auto changes = [](const auto& session) { return session->is_idle != session->may_idle(); };
  if (std::ranges::any_of(SessionStack::get().in_effect(), changes)) apply_stack();
}

void flush_active_sessions() {
  for (const auto& each : active_sessions()) with_session(each, std::mem_fn(&Session::flush));
}

void flush_all_sessions() {
  for (const auto& each : sessions_in_effect()) with_session(each, std::mem_fn(&Session::flush));
}

void note_exception(ExceptionEvent exception, const PythonStack& stack, uint64_t guard) {
  const auto note = [&](Session& session) {
    if (!session.needs.explanations) return;
    const bool updates = stack.in_optimizer && stack.site->module.empty();
    exception.raising.op = &Op::intern(Symbol(kRaiseOp), Symbol("Python"), 0);
    exception.raising.where = {
        .phase = stack.in_backward ? Phase::Backward
                 : updates         ? Phase::Optimizer
                                   : Phase::Forward,
        // The exception has ended the optimizer's step on its way out.
        .step = stack.in_optimizer ? session.steps->of_last_update() : session.steps->current(),
        .site = stack.site,
        .counting = session.steps->counting()};
    if (const DispatchHooks* hooks = dispatch_hooks) hooks->add_failed_node(exception);
    session.note_exception(exception);
  };
  for (const auto& each : active_sessions()) {
    if (guard == 0 || each == session_of_guard(guard)) with_session(each, note);
  }
}

void start_afresh() {
  for (const auto& each : active_sessions())
    with_session(each, std::mem_fn(&Session::start_afresh));
}

void finish_tracing() {
  for (const auto& session : living_sessions()) leave(session);
  report_queued();
  for (const auto& session : living_sessions()) session->report_unmatched();
  for (const std::string& complaint : dump::take_unmet_calls()) report(complaint);
}

void exit_at_once(int status) {
  // A watchdog that exits because a device hangs must not wait for that device.
  if (status == 0) {
    finish_tracing();
    if (ThreadState* thread = ThreadState::current()) thread->drop_sinks();
  }
  Destination::note_exit(status);
}

void join_job(int rank, int ranks) {
  process::join(rank, ranks);
  Destination::follow_rank();
  update_idle_sessions();
}

void enable_simple_trace(const Options& options) {
  enable(options);
}

void enable(const Settings& options) {
  push_entry(kPlainSwitch, make_session(options, kPlainSwitch));
}

void disable_simple_trace() {
  push_entry(kPlainSwitch, nullptr);
}

bool using_simple_trace() {
  return std::ranges::any_of(active_sessions(), [](const auto& each) { return each->signal.on(); });
}

uint64_t begin_guard(const Settings& options) {
  const uint64_t id = new_guard_id();
  push_entry(id, make_session(options, id));
  return id;
}

void end_guard(uint64_t id) {
  leave(session_of_guard(id));
  change_stack([id](SessionStack& stack) { return stack.drop(id); });
}

void pause_guard(uint64_t id) {
  with_session(session_of_guard(id), note_live_storages_of);
  change_stack([id](SessionStack& stack) {
    if (SessionEntry* guard = stack.find(id)) guard->is_paused = true;
    return nullptr;
  });
}

void resume_guard(uint64_t id) {
  const std::shared_ptr<Session> session = session_of_guard(id);
  if (!session) return;
  const SessionEntry resumed{id, session, tag_for(session)};
  override_with(resumed);
  change_stack([&](SessionStack& stack) {
    stack.push(resumed);
    return nullptr;
  });
}

void set_guard_is_for_other_task(uint64_t id, bool is_for_other) {
  const std::lock_guard lock(process::mutex());
  SessionEntry* guard = SessionStack::get().find(id);
  if (guard == nullptr) return;
  guard->is_for_other_task = is_for_other;
  ++process::generation;
  for (const auto& session : SessionStack::get().for_thread({})) ++session->switches_survived;
}

std::shared_ptr<Session> session_of_guard(uint64_t id) {
  const std::lock_guard lock(process::mutex());
  const SessionEntry* guard = SessionStack::get().find(id);
  return guard != nullptr ? guard->session : nullptr;
}

TraceGuard::TraceGuard(const Options& options) : id_(begin_guard(options)) {}

TraceGuard::~TraceGuard() {
  end_guard(id_);
}

std::optional<Settings> options_from_environment() {
  static std::atomic<bool> was_read{false};
  if (was_read) return std::nullopt;
  const char* text = std::getenv("SIMPLE_TRACE");
  const char* ipex = std::getenv("IPEX_SIMPLE_TRACE");
  Request request;
  if (text != nullptr && !trimmed(text).empty()) {
    request = parse_request(text);
  } else if (ipex != nullptr && parse_switch(ipex).value_or(false)) {
    request.options.emplace();
  }
  was_read = true;
  if (request.help) report(options_help());
  return request.options;
}

void obey_environment() {
  try {
    if (const auto options = options_from_environment()) enable(*options);
  } catch (const std::invalid_argument& mistake) {
    report(fmt::format("SIMPLE_TRACE: {}", mistake.what()));
    std::exit(kStatusOfBadOption);
  } catch (const std::exception& failure) {
    report(fmt::format("not tracing: {}", failure.what()));
  }
}

}  // namespace simple_trace
