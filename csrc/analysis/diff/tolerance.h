#pragma once

#include <optional>

#include "analysis/diff/node.h"

namespace simple_trace::analysis::diff {

// |a - b| / max(|a|, |b|), estimated from the sketches. Empty where those cannot tell.
std::optional<double> distance(const Datum& a, const Datum& b);

enum class Likeness : uint8_t { Equal, Close, Unknown, Different };

// Judges whether two values count as the same.
struct Tolerance {
  double rtol = 0;

  [[nodiscard]] Likeness compare(const Datum& a, const Datum& b) const;
  [[nodiscard]] bool accepts(const Datum& a, const Datum& b) const {
    return compare(a, b) <= Likeness::Close;
  }
};

}  // namespace simple_trace::analysis::diff
