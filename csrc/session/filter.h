#pragma once

#include <simple_trace/simple_trace.h>

#include <atomic>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "event/call.h"

namespace simple_trace {

// The options that filter ops, and a record of which of them have matched on any thread.
class Globs {
 public:
  struct Glob {
    std::string_view option;
    std::string text;
    std::atomic<bool> matched{false};
  };

  explicit Globs(const Options& options);

  // Returns a sentence for each glob that matched no op, or one if they matched none together.
  // `among` ends the sentences, and says which ops were seen.
  [[nodiscard]] std::vector<std::string> complaints(std::string_view among) const;

 private:
  friend class Filter;

  std::deque<Glob> op_;
  std::deque<Glob> skip_;
  std::deque<Glob> module_;
  std::deque<Glob> phase_;
  bool skips_views_ = false;
  int depth_;
  std::atomic<bool> any_seen_{false};
  std::atomic<bool> any_shown_{false};
};

// Decides which calls pass the filters. It caches its answers, so each thread needs its own.
class Filter {
 public:
  explicit Filter(Globs& globs);

  bool shows(const Call& call) { return shows_everything_ || passes(call); }

 private:
  bool passes(const Call& call);

  Globs& globs_;
  bool shows_everything_;
  bool has_shown_ = false;
  std::vector<std::optional<bool>> by_op_;
  std::vector<std::optional<bool>> by_module_;
  std::vector<std::optional<bool>> by_phase_;
};

bool includes_rank(const Options& options, int rank);

}  // namespace simple_trace
