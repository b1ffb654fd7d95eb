#pragma once

#include <utility>

#include "diff/comparison.h"

namespace simple_trace::diff {

// A difference, together with what has come of it so far.
struct RootCause {
  Difference difference;
  // How many of its divergences are final results, or have no successor that accounts for them.
  uint64_t open_strong = 0;
  uint64_t open_weak = 0;
  bool is_superseded = false;  // it merged with a likelier cause, which was followed instead
  // It has affected only a library's work on data that no module has touched. If a new weight is
  // used next, the library was loading a model, and its threads may have been paired wrongly.
  bool may_be_loading = false;
  bool precedes_weights = false;
  bool is_beyond_rounding = false;  // it has made some values differ by more than rounding can

  [[nodiscard]] bool is_rounding() const { return difference.kind == DiffKind::Amplified; }
  [[nodiscard]] bool may_be_rounding() const {
    const bool is_given =
        difference.kind == DiffKind::Weights || difference.kind == DiffKind::Argument;
    return (is_rounding() || (difference.borderline && !is_given)) && !is_beyond_rounding;
  }
};

// Two values that differ because of a root cause. It stays open until a successor of theirs differs
// too, and so takes its place, or agrees in a way that excuses it. Unless it `is_strong`, it is
// only weak evidence that the difference matters.
struct Divergence {
  Divergence(std::shared_ptr<RootCause> from, bool strong)
      : root(std::move(from)), is_strong(strong) {
    ++open_divergences();
  }

  void close() { open_divergences() -= std::exchange(is_closed, true) ? 0 : 1; }
  // For a successor that is no proof.
  void use() {
    is_used = true;
    if (is_closed || root->difference.minor) return;
    --open_divergences();
    is_strong = true;
    ++open_divergences();
  }
  // Its values are final results, whatever else has used them or will.
  void make_final() const { ++open_divergences(); }
  [[nodiscard]] uint64_t& open_divergences() const {
    return is_strong ? root->open_strong : root->open_weak;
  }

  std::shared_ptr<RootCause> root;
  bool is_strong;
  bool is_closed = false;
  bool is_used = false;   // so that overwriting its values no longer puts an end to it
  bool is_first = false;  // its values are those of the root's own pair
  // The same op gave other numbers, and not by rounding. Otherwise the values may only be laid out
  // differently, or be steps of two formulas that have nothing to do with each other.
  bool is_firm = false;
  bool is_same_line = false;
  std::array<uint64_t, 2> regions{};  // see Node::Part::region
};

}  // namespace simple_trace::diff
