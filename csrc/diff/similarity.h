#pragma once

#include <optional>

#include "diff/graph.h"

namespace simple_trace::diff {

// A number that stands for a tensor's values in both runs: its hash, or with Evidence::Sketches a
// hash of its sketch and its extremes.
std::optional<uint64_t> fingerprint_of(const stats::TensorStats& stats, Evidence evidence);

// Sketches cannot resolve a smaller distance than this.
inline constexpr double kResolution = 1e-6;

// Rounding alone can exceed the tolerance by up to this factor.
inline constexpr double kMostRounding = 5;

// |a - b| / max(|a|, |b|), estimated from the sketches. Empty where those cannot tell.
std::optional<double> distance(const TensorState& a, const TensorState& b);

enum class Similarity : uint8_t { Equal, Close, Unknown, Different };

// Judges whether two values count as the same.
struct Tolerance {
  double rtol = 0;
  double factor_for_gradients = 1;  // and for what an optimizer computes from them

  [[nodiscard]] double limit_for(const TensorState& state) const {
    const Phase phase = state.producer.phase;
    return phase == Phase::Backward || phase == Phase::Optimizer ? factor_for_gradients * rtol
                                                                 : rtol;
  }
  [[nodiscard]] Similarity compare(const TensorState& a, const TensorState& b) const;
  [[nodiscard]] bool accepts(const TensorState& a, const TensorState& b) const {
    return compare(a, b) <= Similarity::Close;
  }
};

bool have_same_statistics(const TensorState& a, const TensorState& b, double rtol);
// Whether two values that differ are the same numbers in another order.
bool are_permuted(const TensorState& a, const TensorState& b);

// The rest judges whether a node of one run and a node of the other do the same work.

// The same op with the same shapes, from the same line.
bool are_same_site(const Node& a, const Node& b);
// Whether two nodes with the same op and shapes may be paired without weighing others.
bool may_anchor(const Node& a, const Node& b);
// How well two nodes match, or 0 if they cannot be paired. `last` says that both end their runs.
int affinity(const Node& a, const Node& b, Tolerance tolerance, bool last);
// Whether any result of one matches any result of the other. A fused kernel's results have no fixed
// order, so this is all that can be asked of it.
bool share_a_result(const Node& a, const Node& b, Tolerance tolerance);

}  // namespace simple_trace::diff
