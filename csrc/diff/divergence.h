#pragma once

#include <tuple>
#include <utility>

#include "diff/comparison.h"

namespace simple_trace::diff {

// A difference, together with what has come of it so far.
struct Root {
  Difference difference;
  // How many of its divergences are final results, or have yet to be used or overwritten by a later
  // pair.
  uint64_t open_weighty_divergences = 0;
  uint64_t open_light_divergences = 0;
  bool outranked = false;  // it met a likelier culprit, which was followed from there on
  bool unproved = false;   // a tensor that carried it may still have been alive at the end

  // Lower for the likelier culprit.
  [[nodiscard]] auto rank() const {
    return std::tuple(difference.kind == DiffKind::Uninitialised, difference.minor,
                      difference.serial);
  }
};

// The results of one pair that differ because of a root. A divergence is "taken up" when a later
// pair uses or overwrites them. One that is not `weighty` is only weak evidence that the difference
// matters.
struct Divergence {
  Divergence(std::shared_ptr<Root> from, bool is_weighty)
      : root(std::move(from)), weighty(is_weighty) {
    ++open_divergences();
  }

  void take_up() { open_divergences() -= std::exchange(taken_up, true) ? 0 : 1; }
  // Its results are final, whatever else has used them or will.
  void make_final() const { ++open_divergences(); }
  [[nodiscard]] uint64_t& open_divergences() const {
    return weighty ? root->open_weighty_divergences : root->open_light_divergences;
  }

  std::shared_ptr<Root> root;
  bool weighty;
  bool taken_up = false;
  bool is_first = false;              // its results are those of the root's own pair
  std::array<uint64_t, 2> regions{};  // see Node::Result::region
};

}  // namespace simple_trace::diff
