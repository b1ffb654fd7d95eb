#pragma once

#include <functional>
#include <vector>

#include "rules/nan/loss_scaler.h"

namespace simple_trace::rules::nan {

struct PendingHarm {
  Harm harm;
  bool waits = true;            // otherwise only what the program has done so far counts
  bool is_trial = false;        // see Run::is_in_trial()
  bool may_be_dropped = true;   // whether Origin::was_dropped explains it
  uint64_t tested_through = 0;  // for a loss, the newest origin when it was last tested
  int64_t calls_left = 20'000;  // for a program whose step never ends
};

// Holds harms until the end of their step, by which time the program may have shown that it
// expected them, or a loss scaler may have skipped them.
class PendingHarms {
 public:
  PendingHarms(const LossScaler& scaler, std::function<void(Harm)> report)
      : scaler_(scaler), report_(std::move(report)) {}

  void add(PendingHarm pending);
  // For each top-level call that begins.
  void advance(const Call& call) {
    if (!pending_.empty()) [[unlikely]]
      decide_overdue(call);
  }
  // The program has tested values from the origin with that serial.
  void note_test(uint64_t tested, uint64_t newest);
  // It has compared such a number with another, which is how a sampler rejects a proposal.
  void note_comparison(uint64_t compared);
  // Values from this origin have done lasting harm, so those that led to it are reported now.
  void confirm(const Origin& origin);
  // A test is no sign of a correct program if it was followed by an error.
  void decide_all(bool has_failed);

 private:
  void decide_overdue(const Call& call);
  void decide(PendingHarm pending, bool has_failed = false);
  // Removes those for which `test` is true, and returns them with the certain ones first.
  std::vector<PendingHarm> take(const std::function<bool(PendingHarm&)>& test);

  const LossScaler& scaler_;
  std::function<void(Harm)> report_;
  std::vector<PendingHarm> pending_;
};

}  // namespace simple_trace::rules::nan
