#include "diff/similarity.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace simple_trace::diff {

namespace {

constexpr double kSimilar = 0.1;
constexpr size_t kMostResultsTried = 16;

bool is_backward(const Node& node) {
  return node.phase == Phase::Backward || node.phase == Phase::Recompute;
}

// No distance can be less than this. It also sees the huge numbers that sketches leave out.
double distance_of_norms(const TensorState& a, const TensorState& b) {
  const double larger = std::max(a.norm, b.norm);
  const bool has_norms = a.norm >= 0 && b.norm >= 0 && larger > 0 && std::isfinite(larger);
  return has_norms ? std::abs(a.norm - b.norm) / larger : 0;
}

// Compares two values by their storages' contents, and by which of those they take in what order.
Similarity compare_views(const TensorState& a, const TensorState& b, Tolerance tolerance) {
  const TensorState& left = a.sketched();
  const TensorState& right = b.sketched();
  if ((&left == &a && &right == &b) || a.order == 0 || b.order == 0 || a.uninitialised ||
      b.uninitialised) {
    return Similarity::Unknown;
  }
  const Similarity bases = tolerance.compare(left, right);
  const bool take_all_alike = a.order == b.order && a.size == left.size && b.size == right.size;
  if (bases > Similarity::Close) return take_all_alike ? bases : Similarity::Unknown;
  return a.order == b.order ? bases : Similarity::Different;
}

}  // namespace

std::optional<uint64_t> fingerprint_of(const stats::TensorStats& stats, Evidence evidence) {
  if (evidence == Evidence::Hashes) return stats.hash;
  if (evidence != Evidence::Sketches || !stats.sketch) return std::nullopt;
  uint64_t fingerprint = 0;
  for (const float sum : *stats.sketch)
    fingerprint = combine(fingerprint, std::bit_cast<uint32_t>(sum));
  // A sketch leaves out masks, NaN and Inf.
  if (const auto& summary = stats.summary) {
    for (const int64_t count : {summary->nan, summary->posinf, summary->neginf})
      fingerprint = combine(fingerprint, count);
    for (const double extreme : {summary->min, summary->max})
      fingerprint = combine(fingerprint, std::bit_cast<uint64_t>(extreme));
  }
  return fingerprint;
}

std::optional<double> distance(const TensorState& a, const TensorState& b) {
  if (a.size != b.size || !a.known || !b.known) return std::nullopt;
  if (a.fingerprint == b.fingerprint) return 0;
  if (!a.sketch || !b.sketch) return std::nullopt;
  double apart = 0;
  double squares_a = 0;
  double squares_b = 0;
  for (size_t i = 0; i < stats::kSketchSize; ++i) {
    const double x = (*a.sketch)[i];
    const double y = (*b.sketch)[i];
    apart += (x - y) * (x - y);
    squares_a += x * x;
    squares_b += y * y;
  }
  // The true norms are better, unless they hold masks that the sketches leave out.
  const double norm = std::max(a.norm, b.norm);
  const bool has_norms = a.norm >= 0 && b.norm >= 0 && norm < stats::kLargestSketched;
  const double scale = has_norms ? norm : std::sqrt(std::max(squares_a, squares_b));
  const double relative = apart == 0 ? 0 : std::sqrt(apart) / scale;
  if (!std::isfinite(relative)) return std::nullopt;
  const double at_least = distance_of_norms(a, b);
  return at_least > kResolution ? std::max(relative, at_least) : relative;
}

Similarity Tolerance::compare(const TensorState& a, const TensorState& b) const {
  if (a.size != b.size) return Similarity::Different;
  if (a.fingerprint == b.fingerprint) return Similarity::Equal;
  if (!a.known || !b.known) return compare_views(a, b, *this);
  // Token 50001 is not nearly token 50000.
  const bool are_counts = a.counts && b.counts;
  if (rtol == 0 || (are_counts && a.dtype == b.dtype) ||
      (a.norm >= 0 && b.norm >= 0 && a.non_finite != b.non_finite)) {
    return Similarity::Different;
  }
  const auto is_noise = [&](const TensorState& state) {
    return state.typical_number() < rtol * std::max(a.cancelled, b.cancelled);
  };
  if (a.norm >= 0 && b.norm >= 0 && is_noise(a) && is_noise(b)) return Similarity::Close;
  const double limit = are_counts ? std::min(rtol, kResolution) : limit_for(a);
  if (const auto apart = distance(a, b))
    return *apart > limit ? Similarity::Different : Similarity::Close;
  const Similarity views = compare_views(a, b, *this);
  if (views == Similarity::Unknown)
    return distance_of_norms(a, b) > std::max(limit, kResolution) ? Similarity::Different : views;
  // If the bases are identical, something that was not traced has changed one of them.
  return views == Similarity::Equal ? Similarity::Different : views;
}

bool have_same_statistics(const TensorState& a, const TensorState& b, double rtol) {
  const double spread = rtol * (a.max - a.min);
  return a.norm > 0 && b.norm > 0 && a.non_finite == b.non_finite &&
         distance_of_norms(a, b) <= rtol && std::abs(a.min - b.min) <= spread &&
         std::abs(a.max - b.max) <= spread && std::abs(a.mean - b.mean) <= spread;
}

bool are_permuted(const TensorState& a, const TensorState& b) {
  constexpr double kSameStats = 1e-5;
  constexpr double kFarApart = 0.02;
  if (a.size != b.size || a.size < 2) return false;
  const TensorState& left = a.sketched();
  const TensorState& right = b.sketched();
  if (left.size != a.size || right.size != b.size) return false;
  const double bases = distance(left, right).value_or(0);
  if (bases < kFarApart)
    return a.order != b.order && compare_views(a, b, {kFarApart}) == Similarity::Different;
  return have_same_statistics(left, right, kSameStats);
}

bool are_same_site(const Node& a, const Node& b) {
  return a.name == b.name && a.shapes == b.shapes && a.phase == b.phase &&
         a.site->module == b.site->module && a.line == b.line && may_anchor(a, b);
}

// If both nodes have an exact match in the other run, the work was only reordered.
bool may_anchor(const Node& a, const Node& b) {
  return a.values == b.values || !(a.has_exact_match && b.has_exact_match);
}

bool share_a_result(const Node& a, const Node& b, Tolerance tolerance) {
  const auto tried = [&](const Node& node) {
    return std::span(node.results)
        .first(std::min(node.results.size(), node.op->is_fused_kernel() ? kMostResultsTried : 1));
  };
  for (const Node::Result& left : tried(a)) {
    for (const Node::Result& right : tried(b)) {
      if (left.state->size == right.state->size && tolerance.accepts(*left.state, *right.state))
        return true;
    }
  }
  return false;
}

int affinity(const Node& a, const Node& b, Tolerance tolerance, bool last) {
  const bool same_op = a.name == b.name;
  if (a.results.empty() || b.results.empty()) return same_op ? 1 : 0;
  const TensorState& left = *a.results[0].state;
  const TensorState& right = *b.results[0].state;
  const bool fused = a.op->is_fused_kernel() || b.op->is_fused_kernel();
  const bool same_size = left.size == right.size;
  if ((!same_op && !same_size && !fused) ||
      (a.phase != Phase::Unknown && b.phase != Phase::Unknown && is_backward(a) != is_backward(b)))
    return 0;
  // A view or a reading is never paired with a different op that computes.
  if (!same_op && (a.is_view() != b.is_view() || a.reads != b.reads)) return 0;

  const bool same_values = share_a_result(a, b, tolerance);
  const bool same_line = a.line == b.line;
  const bool same_module = a.site->module == b.site->module;
  const bool same_input = std::ranges::any_of(
      std::span(a.inputs).first(std::min<size_t>(3, a.inputs.size())), [&](const StatePtr& input) {
        return std::ranges::any_of(
            std::span(b.inputs).first(std::min<size_t>(3, b.inputs.size())),
            [&](const StatePtr& other) { return tolerance.accepts(*input, *other); });
      });
  if (!same_values) {
    // All of an optimizer's ops have one line.
    const bool repeats = same_op && (same_size || (same_line && a.phase != Phase::Optimizer) ||
                                     (same_input && same_module));
    const bool replaces = same_size && !fused && same_input && (same_line || left.size > 1);
    const bool ends = last && same_size && (fused || left.size > 1);
    const bool moved =
        (a.has_exact_match || b.has_exact_match) && !(same_op && same_line && may_anchor(a, b));
    if (!(repeats || replaces || ends) || moved) return 0;
  }
  const bool similar = !same_values && same_size && distance(left, right).value_or(1) < kSimilar;
  const int weight = 1 + (same_values ? 8 : 0) + (same_op ? 6 : 0) + (similar ? 2 : 0) +
                     (same_input ? 2 : 0) + (same_line ? 4 : 0) + (same_module ? 1 : 0) +
                     (a.shapes == b.shapes ? 1 : 0) +
                     (!a.weight.empty() && a.weight == b.weight ? 2 : 0);
  return a.is_view() ? weight : 4 * weight;
}

}  // namespace simple_trace::diff
