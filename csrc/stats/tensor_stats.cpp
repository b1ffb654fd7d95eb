#include "stats/tensor_stats.h"

#include <cmath>

namespace simple_trace::stats {

void Totals::add(const Totals& other) {
  sum += other.sum;
  squares += other.squares;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  finite += other.finite;
  nan += other.nan;
  posinf += other.posinf;
  neginf += other.neginf;
  hash += other.hash;
  uncounted |= other.uncounted;
  for (size_t i = 0; i < kSketchSize; ++i) sketch[i] += other.sketch[i];
  for (size_t d = 0; box && other.box && d < box->size(); ++d) (*box)[d].add((*other.box)[d]);
  if (!box) box = other.box;
  if (!other.rows) return;
  if (rows) {
    rows->insert(rows->end(), other.rows->begin(), other.rows->end());
  } else {
    rows = other.rows;
  }
}

void Totals::add_zeros(int64_t count) {
  if (count > 0) add({.min = 0, .max = 0, .finite = count});
}

void Totals::repeat(int64_t times) {
  sum *= static_cast<long double>(times);
  squares *= static_cast<long double>(times);
  finite *= times;
  nan *= times;
  posinf *= times;
  neginf *= times;
}

TensorStats Totals::stats(Wanted wanted) const {
  TensorStats result;
  if (wanted.hash) result.hash = hash;
  if (wanted.sketch) result.sketch = sketch;
  result.rows = rows;
  if (!wanted.summary) return result;
  result.box = box;
  constexpr double kNone = std::numeric_limits<double>::quiet_NaN();
  const bool any = finite > 0 && !uncounted;
  const auto count = [&](int64_t found) { return uncounted ? std::min<int64_t>(found, 1) : found; };
  // Adding zero turns -0 into 0: which of the two a minimum keeps depends on the instruction set.
  result.summary = {
      .norm = uncounted ? kNone : static_cast<double>(std::sqrt(squares)),
      .min = any ? min + 0.0 : kNone,
      .max = any ? max + 0.0 : kNone,
      .mean = any ? static_cast<double>(sum / static_cast<long double>(finite)) : kNone,
      .nan = count(nan),
      .posinf = count(posinf),
      .neginf = count(neginf),
      .uncounted = uncounted,
      .is_partial = wanted.partial};
  if (wanted.partial) std::swap(result.summary, result.touched);
  return result;
}

}  // namespace simple_trace::stats
