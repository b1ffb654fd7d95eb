#pragma once

#include <map>
#include <utility>

#include "rules/nan/pending_harms.h"

namespace simple_trace::rules::nan {

// Finds the trials that a line search outside torch.optim rejects. It compares Python numbers, so
// the rejection shows only in what it tries next.
class LineSearches {
 public:
  LineSearches(model::Storages& storages, const TaintTracker& tracker, PendingHarms& pending)
      : storages_(storages), tracker_(tracker), pending_(pending) {}

  // For each of the program's calls that has returned.
  void add(const Call& call);
  void backward_began(bool has_finite_loss);
  // Whether a trial may be under way, and whether the program has been acting like a line search.
  [[nodiscard]] bool is_possible() const { return !moves_.empty() || is_outside_torch_; }
  [[nodiscard]] bool is_likely() const {
    return is_possible() && (!has_run_optimizer_ || has_backtracked_);
  }

 private:
  struct Move {
    double length;
    uint64_t newest_origin;
  };

  void note_move(const Call& call);

  model::Storages& storages_;
  const TaintTracker& tracker_;
  PendingHarms& pending_;
  // Since the last backward pass, by line and direction, as in `x - length * gradient`.
  std::map<std::pair<const Site*, model::StorageId>, Move> moves_;
  // An optimizer such as SciPy's takes the loss as a number and the gradient as an array.
  bool has_read_number_ = false;
  bool has_read_array_ = false;
  bool is_outside_torch_ = false;
  bool has_backtracked_ = false;
  bool has_run_backward_ = false;
  bool has_run_optimizer_ = false;
};

}  // namespace simple_trace::rules::nan
