#include "analysis/diff/tolerance.h"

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
    // An accelerator's views are not read, so they are judged by what they look into, and how.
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
  // Views have no sketches, and are as near as what they look into.
  const Datum& left = a.sketch || !a.whole ? a : *a.whole;
  const Datum& right = b.sketch || !b.whole ? b : *b.whole;
  const bool direct = &left == &a && &right == &b;
  const auto apart = distance(left, right);
  if (!apart) return Likeness::Unknown;
  if (*apart > rtol) return direct ? Likeness::Different : Likeness::Unknown;
  // If that is the same bit for bit, then they look into it in different ways.
  return direct || left.fingerprint != right.fingerprint ? Likeness::Close : Likeness::Different;
}

}  // namespace simple_trace::analysis::diff
