#include "session/switches.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "base/lasting.h"
#include "base/messages.h"
#include "base/text.h"
#include "session/destination.h"
#include "session/hooks.h"
#include "session/options.h"
#include "session/thread_state.h"

namespace simple_trace {
namespace {

constexpr uint64_t kPlainSwitch = 0;  // the id that enable and disable share

struct Decision {
  uint64_t id;
  std::shared_ptr<Session> session;  // null for "off"
};

// Oldest first. Use it under process::mutex().
std::vector<Decision>& decisions() {
  return lasting([] { return std::vector<Decision>(); });
}

// Drops the decision `id`, then lets `change` add one, and makes the newest take effect.
template <class Change>
void decide(uint64_t id, const Change& change) {
  std::shared_ptr<Session> session;
  std::shared_ptr<Session> ended;
  std::string failure;
  {
    const std::lock_guard lock(process::mutex());
    if (const auto old = std::ranges::find(decisions(), id, &Decision::id);
        old != decisions().end()) {
      ended = std::move(old->session);
      decisions().erase(old);
    }
    change(decisions());
    ++process::generation;
    session = active_session();
    if (session) session->resting = session->may_rest();
    try {
      if (const Capture* hooks = capture)
        hooks->set_active(session != nullptr, session && !session->resting);
    } catch (const std::exception& error) {
      failure = error.what();
    }
  }
  if (session && !failure.empty()) stop_after_failure(*session, failure);
  if (ThreadState* thread = ThreadState::current()) thread->drop_lane_of_ended_session();
  if (ended) ended->report_unmatched();
}

template <class Work>
void with_active_session(const Work& work) {
  const auto session = active_session();
  try {
    if (session) work(*session);
  } catch (const std::exception& failure) {
    stop_after_failure(*session, failure.what());
  }
  report_queued();
}

void leave_active_session() {
  with_active_session([](Session& session) {
    session.note_survivors();
    session.flush();
  });
}

void add_decision(uint64_t id, std::shared_ptr<Session> session) {
  leave_active_session();
  if (session) forget_reported();
  decide(id, [&](auto& all) { all.push_back({id, std::move(session)}); });
}

void drop_decision(uint64_t id) {
  decide(id, [](auto& /*all*/) {});
}

uint64_t new_decision_id() {
  static std::atomic<uint64_t> last{kPlainSwitch};
  return ++last;
}

}  // namespace

std::shared_ptr<Session> active_session() {
  const std::lock_guard lock(process::mutex());
  if (decisions().empty()) return nullptr;
  const std::shared_ptr<Session>& newest = decisions().back().session;
  return newest && !newest->failed ? newest : nullptr;
}

void stop_after_failure(Session& session, std::string_view reason) {
  if (session.failed.exchange(true)) return;
  drop_decision(new_decision_id());
  report(fmt::format("tracing stopped: {}", first_line(reason)));
}

void rest_or_wake() {
  const std::lock_guard lock(process::mutex());
  const auto session = active_session();
  if (!session || session->resting == session->may_rest()) return;
  session->resting = !session->resting;
  ++process::generation;
  if (const Capture* hooks = capture) hooks->set_active(true, !session->resting);
}

void flush_active_session() {
  with_active_session([](Session& session) { session.flush(); });
}

void note_ending(Ending ending, const PythonStack& stack) {
  with_active_session([&](Session& session) {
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
  with_active_session([](Session& session) {
    for (const auto& consumer : session.consumers()) consumer->start_afresh();
  });
}

void finish_tracing() {
  leave_active_session();
  std::unique_lock lock(process::mutex());
  const std::vector<Decision> all = decisions();
  lock.unlock();
  for (const Decision& decision : all) {
    if (decision.session) decision.session->report_unmatched();
  }
}

void exit_at_once(int status) {
  // A watchdog that exits because a device hangs must not wait for that device.
  if (status == 0) {
    finish_tracing();
    if (ThreadState* thread = ThreadState::current()) thread->drop_lane();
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

uint64_t begin_guard(std::shared_ptr<Session> session) {
  const uint64_t id = new_decision_id();
  add_decision(id, std::move(session));
  return id;
}

void end_guard(uint64_t id) {
  session_of_guard(id) == active_session() ? leave_active_session() : flush_active_session();
  drop_decision(id);
}

std::shared_ptr<Session> session_of_guard(uint64_t id) {
  const std::lock_guard lock(process::mutex());
  const auto found = std::ranges::find(decisions(), id, &Decision::id);
  return found != decisions().end() ? found->session : nullptr;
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
