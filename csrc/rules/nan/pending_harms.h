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
  uint64_t tested_through = 0;  // the newest origin when a later test found it
  bool awaits_update = true;    // the program has not yet discarded or checked its gradients
  std::shared_ptr<const Origin> returned{};  // for a read, what has since come in from numpy
  bool has_met_optimizer = false;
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
  // Data with NaN or Inf has come in, which may be what the program has just read.
  void note_return(const std::shared_ptr<const Origin>& origin);
  // It has tested or cleared the gradients.
  void note_other_path();
  // It has begun a backward pass. That site, if any, reads its losses just before.
  void note_backward(const Site* loss_reader);
  // Its optimizer has changed a parameter.
  void note_update();
  // It has taken back the move that made the origins after the one with that serial.
  void drop_newer_than(uint64_t serial);
  // An optimizer outside torch has tried another point, at which the loss is finite.
  void note_retry();
  [[nodiscard]] bool has_loss() const;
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
