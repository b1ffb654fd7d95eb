#include "analysis/diff/similarity.h"

#include <algorithm>
#include <cmath>

namespace simple_trace::analysis::diff {

std::optional<double> distance(const Datum& a, const Datum& b) {
  if (a.size != b.size || !a.known || !b.known) return std::nullopt;
  if (a.fingerprint == b.fingerprint) return 0;
  if (!a.sketch || !b.sketch) return std::nullopt;
  double apart = 0;
  double squares_a = 0;
  double squares_b = 0;
  for (size_t i = 0; i < values::kSketchSize; ++i) {
    const double x = (*a.sketch)[i];
    const double y = (*b.sketch)[i];
    apart += (x - y) * (x - y);
    squares_a += x * x;
    squares_b += y * y;
  }
  // The true norms are better, unless they hold masks that the sketches leave out.
  const double norm = std::max(a.norm, b.norm);
  const bool has_norms = a.norm >= 0 && b.norm >= 0 && norm < values::kLargestSketched;
  const double scale = has_norms ? norm : std::sqrt(std::max(squares_a, squares_b));
  if (apart == 0) return 0;
  const double relative = std::sqrt(apart) / scale;
  return std::isfinite(relative) ? std::optional(relative) : std::nullopt;
}

Likeness Tolerance::compare(const Datum& a, const Datum& b) const {
  if (a.fingerprint == b.fingerprint && a.size == b.size) return Likeness::Equal;
  if (a.size != b.size) return Likeness::Different;
  if (!a.known || !b.known) {
    // Views on an accelerator have no figures, so they are compared by their bases and their
    // geometry.
    if (!a.whole || !b.whole || a.whole->geometry != b.whole->geometry || a.uninitialised ||
        b.uninitialised) {
      return Likeness::Unknown;
    }
    const Likeness wholes = compare(*a.whole, *b.whole);
    if (wholes > Likeness::Close) return Likeness::Unknown;
    return a.geometry == b.geometry ? wholes : Likeness::Different;
  }
  if (rtol == 0 || (a.norm >= 0 && b.norm >= 0 && a.non_finite != b.non_finite))
    return Likeness::Different;
  // Views have no sketches, so the distance between their bases is used.
  const Datum& left = a.sketch || !a.whole ? a : *a.whole;
  const Datum& right = b.sketch || !b.whole ? b : *b.whole;
  const bool direct = &left == &a && &right == &b;
  const auto apart = distance(left, right);
  if (!apart) return Likeness::Unknown;
  if (*apart > rtol) return direct ? Likeness::Different : Likeness::Unknown;
  // If the bases are identical, the views can differ only because they select different elements.
  return direct || left.fingerprint != right.fingerprint ? Likeness::Close : Likeness::Different;
}

namespace {

constexpr double kSimilar = 0.1;
constexpr size_t kMostResultsTried = 16;

// Two checkouts of a program differ in their folders.
bool are_same_line(const Site& a, const Site& b) {
  const auto name = [](Symbol file) { return file.text().substr(file.text().rfind('/') + 1); };
  return a.line == b.line && (a.file == b.file || name(a.file) == name(b.file));
}

bool is_backward(const Node& node) {
  return node.phase == Phase::Backward || node.phase == Phase::Recompute;
}

}  // namespace

bool are_same_site(const Node& a, const Node& b) {
  return a.name == b.name && a.shapes == b.shapes && a.phase == b.phase &&
         a.site->module == b.site->module && are_same_line(*a.site, *b.site) && may_anchor(a, b);
}

// If both nodes have an exact twin in the other run, the work was only reordered, as by two
// threads.
bool may_anchor(const Node& a, const Node& b) {
  return a.values == b.values || !(a.has_twin && b.has_twin);
}

bool share_a_result(const Node& a, const Node& b, Tolerance tolerance) {
  const auto tried = [&](const Node& node) {
    return std::span(node.results)
        .first(std::min(node.results.size(), node.op->is_fused_kernel() ? kMostResultsTried : 1));
  };
  for (const Node::Result& left : tried(a)) {
    for (const Node::Result& right : tried(b)) {
      if (left.datum->size == right.datum->size && tolerance.accepts(*left.datum, *right.datum))
        return true;
    }
  }
  return false;
}

int affinity(const Node& a, const Node& b, Tolerance tolerance, bool last) {
  const bool same_op = a.name == b.name;
  if (a.results.empty() || b.results.empty()) return same_op ? 1 : 0;
  const Datum& left = *a.results[0].datum;
  const Datum& right = *b.results[0].datum;
  const bool fused = a.op->is_fused_kernel() || b.op->is_fused_kernel();
  const bool same_size = left.size == right.size;
  if ((!same_op && !same_size && !fused) ||
      (a.phase != Phase::Unknown && b.phase != Phase::Unknown && is_backward(a) != is_backward(b)))
    return 0;
  // A view or a reading is never paired with a different op that computes.
  if (a.is_view() != b.is_view() || a.reads != b.reads) {
    if (!same_op) return 0;
  }

  const bool same_values = share_a_result(a, b, tolerance);
  const bool same_line = are_same_line(*a.site, *b.site);
  const bool same_module = a.site->module == b.site->module;
  const bool same_input = std::ranges::any_of(
      std::span(a.inputs).first(std::min<size_t>(3, a.inputs.size())), [&](const DatumPtr& input) {
        return std::ranges::any_of(
            std::span(b.inputs).first(std::min<size_t>(3, b.inputs.size())),
            [&](const DatumPtr& other) { return tolerance.accepts(*input, *other); });
      });
  if (!same_values) {
    const bool repeats = same_op && (same_size || same_line || (same_input && same_module));
    const bool replaces = same_size && !fused && same_input && (same_line || left.size > 1);
    const bool ends = last && same_size && (fused || left.size > 1);
    const bool moved = (a.has_twin || b.has_twin) && !(same_op && same_line && may_anchor(a, b));
    if (!(repeats || replaces || ends) || moved) return 0;
  }
  const bool similar = !same_values && same_size && distance(left, right).value_or(1) < kSimilar;
  const int weight = 1 + (same_values ? 8 : 0) + (same_op ? 6 : 0) + (similar ? 2 : 0) +
                     (same_input ? 2 : 0) + (same_line ? 4 : 0) + (same_module ? 1 : 0) +
                     (a.shapes == b.shapes ? 1 : 0);
  return a.is_view() ? weight : 4 * weight;
}

}  // namespace simple_trace::analysis::diff
