#include "session/decisions.h"

#include <algorithm>
#include <ranges>

#include "base/lasting.h"

namespace simple_trace {
namespace {

std::shared_ptr<Session> unless_failed(const std::shared_ptr<Session>& session) {
  return session && !session->failed ? session : nullptr;
}

}  // namespace

Decisions& Decisions::get() {
  return lasting([] { return Decisions(); });
}

std::shared_ptr<Session> Decisions::drop(uint64_t id) {
  const auto found = std::ranges::find(all_, id, &Decision::id);
  if (found == all_.end()) return nullptr;
  std::shared_ptr<Session> session = std::move(found->session);
  all_.erase(found);
  if (session) session->ended = true;
  return session;
}

std::shared_ptr<Session> Decisions::session_of(uint64_t id) const {
  const auto found = std::ranges::find(all_, id, &Decision::id);
  return found != all_.end() ? found->session : nullptr;
}

std::shared_ptr<Session> Decisions::for_process() const {
  for (const Decision& decision : all_ | std::views::reverse) {
    if (!decision.is_for_one_thread()) return unless_failed(decision.session);
  }
  return nullptr;
}

// Only the thread itself can override its own guard.
std::shared_ptr<Session> Decisions::for_thread(std::span<const uint64_t> marks) const {
  for (const Decision& decision : all_ | std::views::reverse) {
    if (std::ranges::count(marks, decision.made_on) == 0) continue;
    if (decision.is_for_one_thread()) return unless_failed(decision.session);
    break;
  }
  return for_process();
}

bool Decisions::any_for_one_thread() const {
  return std::ranges::any_of(all_, &Decision::is_for_one_thread);
}

std::vector<std::shared_ptr<Session>> Decisions::in_effect() const {
  std::vector<std::shared_ptr<Session>> sessions;
  if (auto session = for_process()) sessions.push_back(std::move(session));
  for (const Decision& decision : all_) {
    if (decision.is_for_one_thread() && for_thread({&decision.made_on, 1}) == decision.session)
      sessions.push_back(decision.session);
  }
  return sessions;
}

std::vector<std::shared_ptr<Session>> Decisions::living() const {
  std::vector<std::shared_ptr<Session>> sessions;
  for (const Decision& decision : all_) {
    if (decision.session) sessions.push_back(decision.session);
  }
  return sessions;
}

}  // namespace simple_trace
