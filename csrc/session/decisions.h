#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "session/session.h"

namespace simple_trace {

// The switches and guards that stand, and which of them decides for a thread. Use it under
// process::mutex().
class Decisions {
 public:
  struct Decision {
    uint64_t id;
    std::shared_ptr<Session> session;  // null for "off"
    uint64_t made_on;                  // the mark of the thread, or 0 if that has none

    [[nodiscard]] bool is_for_one_thread() const { return session && session->options.this_thread; }
  };

  static Decisions& get();

  void add(Decision decision) { all_.push_back(std::move(decision)); }
  // Returns its session, if it had one.
  std::shared_ptr<Session> drop(uint64_t id);

  [[nodiscard]] std::shared_ptr<Session> session_of(uint64_t id) const;
  // These two return null for "off", and for a session that has failed.
  [[nodiscard]] std::shared_ptr<Session> for_process() const;
  [[nodiscard]] std::shared_ptr<Session> for_thread(std::span<const uint64_t> marks) const;
  [[nodiscard]] bool any_for_one_thread() const;
  // Those that some thread may be reporting to.
  [[nodiscard]] std::vector<std::shared_ptr<Session>> in_effect() const;
  // With those that a newer decision overrides.
  [[nodiscard]] std::vector<std::shared_ptr<Session>> living() const;

 private:
  std::vector<Decision> all_;  // oldest first
};

}  // namespace simple_trace
