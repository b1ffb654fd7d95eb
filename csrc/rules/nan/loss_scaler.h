#pragma once

#include <optional>

#include "rules/nan/taint_tracker.h"

namespace simple_trace::rules::nan {

// Whether a smaller loss scale might have avoided it.
bool may_come_from_scaling(const Origin& origin);

// Follows the steps that a GradScaler skips.
class LossScaler {
 public:
  // Returns a harm if it has skipped more steps than any loss scale explains.
  std::optional<Harm> add(const Call& call, const TaintTracker& tracker);
  // A hint, if it is still skipping and has been for long.
  [[nodiscard]] const std::optional<Harm>& still_skipping() const { return still_skipping_; }
  [[nodiscard]] bool has_skipped(const Origin& origin) const {
    return origin.serial <= skipped_through_ && may_come_from_scaling(origin);
  }

 private:
  Taint in_step_;                 // the oldest that it has found in this step's gradients
  uint64_t skipped_through_ = 0;  // the newest origin that it has thrown away
  int skips_in_a_row_ = 0;
  std::optional<Harm> still_skipping_;
};

}  // namespace simple_trace::rules::nan
