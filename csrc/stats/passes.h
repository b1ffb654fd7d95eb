#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "stats/scalar.h"
#include "stats/tensor_stats.h"
#include "stats/walk.h"

// Splits a tensor into passes over its memory. The CPU code and the CUDA kernel both use this.
namespace simple_trace::stats {

// Raw memory seen as a tensor. Strides count elements and are never negative.
struct StridedView {
  const void* data = nullptr;
  Scalar scalar = Scalar::Float32;
  std::span<const int64_t> sizes{};
  std::span<const int64_t> strides{};
  bool complex = false;  // each element is a real and an imaginary number, and counts as both
  bool conjugated = false;
  bool negated = false;
  bool may_be_gone = false;  // torch did not allocate it, so it may have been unmapped or truncated
};

// How many rows of it get a fingerprint, which is all or none.
inline int64_t count_rows(const StridedView& view) {
  if (view.sizes.empty() || view.sizes.back() == 0 || view.complex || view.negated) return 0;
  int64_t rows = 1;
  for (const int64_t size : view.sizes.first(view.sizes.size() - 1)) rows *= size;
  return rows <= kMostRows ? rows : 0;
}

// Numbers to be read in one walk, all with the same sign.
struct Pass {
  const char* data;
  Scalar scalar;
  bool negated;
  int64_t first_index;
  int64_t repeats;  // for Totals::repeat()
  Wanted wanted;
  const Walk& walk;
};

// Stands for a dimension, in the axis that leads from a real part to its imaginary part.
inline constexpr int64_t kComplexParts = -1;

// Conjugation negates only the imaginary parts, so the real and imaginary parts get a pass each.
inline bool splits_parts(const StridedView& view) {
  return view.complex && view.conjugated;
}

// Calls `visit` with the size, the stride in numbers and the dimension of each axis of a pass, from
// the last dimension to the first. Returns how often the axes that it has left out repeat the rest.
template <class Visit>
int64_t for_each_axis(const StridedView& view, bool with_repeats, const Visit& visit) {
  if (view.complex && !splits_parts(view)) visit(2, 1, kComplexParts);
  int64_t repeats = 1;
  for (int64_t d = std::ssize(view.sizes); d-- > 0;) {
    if (view.strides[d] == 0 && !with_repeats) {
      repeats *= view.sizes[d];
    } else {
      visit(view.sizes[d], view.strides[d] * (view.complex ? 2 : 1), d);
    }
  }
  return repeats;
}

template <class Visit>
void for_each_sign(const StridedView& view, Wanted wanted, const Visit& visit) {
  const bool split = splits_parts(view);
  Walk walk;
  int64_t index_step = !wanted.hash ? 0 : split ? 2 : 1;
  const int64_t repeats =
      for_each_axis(view, wanted.hash, [&](int64_t size, int64_t stride, int64_t /*dimension*/) {
        walk.add({size, stride, index_step});
        index_step *= size;
      });
  walk.simplify();

  const auto* data = static_cast<const char*>(view.data);
  visit(Pass{data, view.scalar, view.negated, 0, repeats, wanted, walk});
  if (split)
    visit(Pass{data + width_of(view.scalar), view.scalar, !view.negated, 1, repeats, wanted, walk});
}

// Calls `visit` with a pass that goes through the rows in logical order, if count_rows() found any.
template <class Visit>
void with_logical_pass(const StridedView& view, const Visit& visit) {
  Walk walk;
  int64_t index_step = 1;
  for (size_t d = view.sizes.size(); d-- > 0; index_step *= view.sizes[d])
    walk.add_outermost({view.sizes[d], view.strides[d], index_step});
  walk.simplify();
  visit(Pass{static_cast<const char*>(view.data), view.scalar, false, 0, 1, {.rows = true}, walk});
}

// Calls `visit` with at most four passes, whose totals add up to the tensor's, without its rows.
template <class Visit>
void for_each_pass(const StridedView& view, Wanted wanted, const Visit& visit) {
  wanted.rows = false;
  if (std::ranges::find(view.sizes, 0) != view.sizes.end()) return;
  const bool broadcast = std::ranges::find(view.strides, 0) != view.strides.end();
  if (!broadcast || !wanted.summary || !wanted.hash) return for_each_sign(view, wanted, visit);
  // In a broadcast tensor, the summary reads each stored number once, but the hash must visit every
  // repetition. They get separate passes so that asking for the hash cannot change the rounding of
  // the summary.
  for_each_sign(view, {.summary = true, .box = wanted.box}, visit);
  for_each_sign(view, {.hash = true, .sketch = wanted.sketch}, visit);
}

}  // namespace simple_trace::stats
