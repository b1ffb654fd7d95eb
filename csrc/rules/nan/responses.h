#pragma once

#include <unordered_map>

#include "rules/nan/taint_tracker.h"

namespace simple_trace::rules::nan {

// Finds the signs that a program expects a NaN or Inf, and notes them on the value's origin.
class Responses {
 public:
  // Give it each of the program's calls that has returned, before its results get their taints.
  // Returns the newest origin whose values the call has tested, or 0.
  uint64_t add(const Call& call, const TaintTracker& tracker);
  void backward_began() { is_after_backward_ = true; }

  // What the program has done so far, even to finite values, shows whether a test may follow.
  [[nodiscard]] bool tests_after_reading() const { return tests_after_reading_; }
  [[nodiscard]] bool tests_after_backward() const { return tests_after_backward_; }

 private:
  // As with math.isnan(loss.item()), which runs no op of its own.
  bool is_tested_in_source(const Site& site);

  uint64_t last_read_ = 0;  // a storage
  int64_t step_ = 0;
  bool is_after_backward_ = false;  // and before the next step or forward pass
  bool tests_after_reading_ = false;
  bool tests_after_backward_ = false;
  std::unordered_map<const Site*, bool> tested_in_source_;
};

}  // namespace simple_trace::rules::nan
