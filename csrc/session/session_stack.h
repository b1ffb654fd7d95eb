#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "session/session.h"

namespace simple_trace {

using Sessions = std::vector<std::shared_ptr<Session>>;

// A call of enable or disable, or a guard that is open.
struct SessionEntry {
  uint64_t id;
  std::shared_ptr<Session> session;  // null for "off"
  uint64_t made_on;                  // the tag of the thread, or 0 if that has none
  bool is_paused = false;            // as a generator's guard is between its items
  bool is_for_other_task = false;    // than the one that its thread is running

  [[nodiscard]] bool is_for_one_thread() const { return session && session->options.this_thread; }
};

// Decides which sessions apply to a thread. Use it under process::mutex().
class SessionStack {
 public:
  static SessionStack& get();

  // It becomes the newest, in place of any entry with its id.
  void push(SessionEntry entry);
  // Returns its session, if it had one.
  std::shared_ptr<Session> drop(uint64_t id);
  // Null if it has been dropped. It is valid until the next change.
  SessionEntry* find(uint64_t id);

  // The session that decides comes last, after the outer ones whose rules stay on. With no tags,
  // these are the sessions of a thread that has no guard of its own.
  [[nodiscard]] Sessions for_thread(std::span<const uint64_t> tags) const;
  [[nodiscard]] bool any_for_one_thread() const;
  // Those that some thread may be reporting to.
  [[nodiscard]] Sessions in_effect() const;
  // With those that are paused, or that a newer entry overrides.
  [[nodiscard]] Sessions living() const;

 private:
  [[nodiscard]] const SessionEntry* deciding_for(std::span<const uint64_t> tags) const;

  std::vector<SessionEntry> all_;  // oldest first
};

}  // namespace simple_trace
