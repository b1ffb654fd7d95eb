#pragma once

#include <tuple>
#include <utility>

#include "diff/comparison.h"

namespace simple_trace::diff {

// A difference, together with what has come of it so far.
struct RootCause {
  Difference difference;
  // How many of its divergences are final results, or have not been consumed yet.
  uint64_t open_strong = 0;
  uint64_t open_weak = 0;
  bool is_superseded = false;  // it merged with a likelier cause, which was followed instead
  bool unproved = false;       // a tensor that carried it may still have been alive at the end

  // Lower for the likelier cause.
  [[nodiscard]] auto rank() const {
    return std::tuple(difference.kind == DiffKind::Uninitialised, difference.minor,
                      difference.serial);
  }
};

// The results of one pair that differ because of a root cause. A later pair consumes them by using
// or overwriting them. Unless it `is_strong`, it is only weak evidence that the difference matters.
struct Divergence {
  Divergence(std::shared_ptr<RootCause> from, bool strong)
      : root(std::move(from)), is_strong(strong) {
    ++open_divergences();
  }

  void consume() { open_divergences() -= std::exchange(is_consumed, true) ? 0 : 1; }
  // Its results are final, whatever else has used them or will.
  void make_final() const { ++open_divergences(); }
  [[nodiscard]] uint64_t& open_divergences() const {
    return is_strong ? root->open_strong : root->open_weak;
  }

  std::shared_ptr<RootCause> root;
  bool is_strong;
  bool is_consumed = false;
  bool is_first = false;              // its results are those of the root's own pair
  std::array<uint64_t, 2> regions{};  // see Node::Result::region
};

}  // namespace simple_trace::diff
