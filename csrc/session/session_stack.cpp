#include "session/session_stack.h"

#include <algorithm>
#include <ranges>

#include "base/leaked_singleton.h"

namespace simple_trace {
namespace {

bool was_made_by(const SessionEntry& entry, std::span<const uint64_t> tags) {
  return std::ranges::count(tags, entry.made_on) > 0;
}

bool applies_to(const SessionEntry& entry, std::span<const uint64_t> tags) {
  return !entry.is_paused && !entry.is_for_other_task &&
         (!entry.is_for_one_thread() || was_made_by(entry, tags));
}

// `sessions` are those inside it, innermost first.
void add_outer(const std::shared_ptr<Session>& outer, Sessions& sessions) {
  const auto shares_output = [&](const auto& inner) {
    return inner->destination == outer->destination;
  };
  const auto same = std::ranges::find_if(sessions, [&](const auto& inner) {
    return shares_output(inner) && inner->options == outer->options;
  });
  if (same != sessions.end()) {
    *same = outer;  // as in a recursive function, where a second check would only repeat the first
  } else if (!writes_to_file(outer->options) || std::ranges::none_of(sessions, shares_output)) {
    sessions.push_back(outer);  // a file takes each call once: see make_session()
  }
}

}  // namespace

SessionStack& SessionStack::get() {
  return leaked_singleton<SessionStack>();
}

void SessionStack::push(SessionEntry entry) {
  std::erase_if(all_, [&](const SessionEntry& old) { return old.id == entry.id; });
  all_.push_back(std::move(entry));
}

std::shared_ptr<Session> SessionStack::drop(uint64_t id) {
  const auto found = std::ranges::find(all_, id, &SessionEntry::id);
  if (found == all_.end()) return nullptr;
  std::shared_ptr<Session> session = std::move(found->session);
  all_.erase(found);
  if (session) session->ended = true;
  return session;
}

SessionEntry* SessionStack::find(uint64_t id) {
  const auto found = std::ranges::find(all_, id, &SessionEntry::id);
  return found != all_.end() ? &*found : nullptr;
}

// Only the thread itself can override its own guard.
const SessionEntry* SessionStack::deciding_for(std::span<const uint64_t> tags) const {
  const SessionEntry* of_process = nullptr;
  for (const SessionEntry& entry : all_ | std::views::reverse) {
    if (!applies_to(entry, tags)) continue;
    if (entry.is_for_one_thread()) return &entry;
    if (of_process == nullptr) of_process = &entry;
    if (tags.empty() || was_made_by(entry, tags)) break;
  }
  return of_process;
}

Sessions SessionStack::for_thread(std::span<const uint64_t> tags) const {
  const SessionEntry* deciding = deciding_for(tags);
  if (deciding == nullptr || !deciding->session) return {};
  Sessions sessions;
  if (!deciding->session->failed) sessions.push_back(deciding->session);
  if (deciding->session->options.is_exclusive) return sessions;
  bool is_off_for_process = false;
  for (const SessionEntry& outer : all_ | std::views::reverse) {
    if (&outer == deciding || !applies_to(outer, tags)) continue;
    if (!outer.session) {
      if (tags.empty() || was_made_by(outer, tags)) break;
      is_off_for_process = true;
    } else if (outer.session->plan->has_rules && !outer.session->failed &&
               (outer.is_for_one_thread() || !is_off_for_process)) {
      add_outer(outer.session, sessions);
    }
  }
  std::ranges::reverse(sessions);
  return sessions;
}

bool SessionStack::any_for_one_thread() const {
  return std::ranges::any_of(all_, &SessionEntry::is_for_one_thread);
}

Sessions SessionStack::in_effect() const {
  Sessions sessions = for_thread({});
  std::vector<uint64_t> threads;
  for (const SessionEntry& entry : all_) {
    if (!entry.is_for_one_thread() || entry.is_paused || entry.session->failed) continue;
    if (entry.is_for_other_task) {
      sessions.push_back(entry.session);
    } else if (std::ranges::count(threads, entry.made_on) == 0) {
      threads.push_back(entry.made_on);
      std::ranges::copy_if(
          for_thread({&entry.made_on, 1}), std::back_inserter(sessions),
          [&](const auto& session) { return std::ranges::count(sessions, session) == 0; });
    }
  }
  return sessions;
}

Sessions SessionStack::living() const {
  Sessions sessions;
  for (const SessionEntry& entry : all_) {
    if (entry.session) sessions.push_back(entry.session);
  }
  return sessions;
}

}  // namespace simple_trace
