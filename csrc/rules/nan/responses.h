#pragma once

#include <unordered_map>

#include "rules/nan/pending_harms.h"

namespace simple_trace::rules::nan {

// Finds the signs that a program expects a NaN or Inf, and notes them on the value's origin and on
// the harms that are pending.
class Responses {
 public:
  explicit Responses(PendingHarms& pending) : pending_(pending) {}

  // Give it each of the program's calls that has returned, before its results get their taints.
  void add(const Call& call, const TaintTracker& tracker);
  void backward_began() {
    is_after_backward_ = true;
    pending_.note_backward(loss_reader_);
  }

  // What the program has done so far, even to finite values, shows whether a test may follow.
  [[nodiscard]] bool may_test_after(const Call& read) const {
    return tests_after_reading_ || read.where.site == loss_reader_;
  }
  [[nodiscard]] bool tests_after_backward() const { return tests_after_backward_; }

 private:
  void note_test(const TaintTracker::Taints& taints, const TaintTracker& tracker);
  // As with math.isnan(loss.item()), which runs no op of its own.
  bool is_tested_in_source(const Site& site);

  PendingHarms& pending_;
  std::pair<uint64_t, const Site*> last_read_;  // a storage, and where
  const Site* loss_reader_ = nullptr;
  int64_t step_ = 0;
  bool is_after_backward_ = false;  // and before the next step or forward pass
  bool tests_after_reading_ = false;
  bool tests_after_backward_ = false;
  std::unordered_map<const Site*, bool> tested_in_source_;
};

}  // namespace simple_trace::rules::nan
