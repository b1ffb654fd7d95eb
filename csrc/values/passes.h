#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "values/figures.h"
#include "values/scalar.h"
#include "values/walk.h"

// Splits a tensor into passes over its memory. The CPU code and the CUDA kernel both use this.
namespace simple_trace::values {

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

template <class Visit>
void for_each_sign(const StridedView& view, Wanted wanted, const Visit& visit) {
  const int64_t parts = view.complex ? 2 : 1;
  // Conjugation negates only the imaginary parts, so the real and imaginary parts get a pass each.
  const bool split = view.complex && view.conjugated;
  Walk walk;
  if (view.complex && !split) walk.add({.size = 2, .stride = 1, .index_step = wanted.hash ? 1 : 0});
  int64_t index_step = wanted.hash ? parts : 0;
  int64_t repeats = 1;
  for (size_t d = view.sizes.size(); d-- > 0;) {
    if (view.strides[d] == 0 && !wanted.hash) {
      repeats *= view.sizes[d];
    } else {
      walk.add({view.sizes[d], view.strides[d] * parts, index_step});
    }
    index_step *= view.sizes[d];
  }
  walk.simplify();

  const auto* data = static_cast<const char*>(view.data);
  visit(Pass{data, view.scalar, view.negated, 0, repeats, wanted, walk});
  if (split)
    visit(Pass{data + width_of(view.scalar), view.scalar, !view.negated, 1, repeats, wanted, walk});
}

// Calls `visit` with at most four passes, whose totals add up to the tensor's.
template <class Visit>
void for_each_pass(const StridedView& view, Wanted wanted, const Visit& visit) {
  if (std::ranges::find(view.sizes, 0) != view.sizes.end()) return;
  const bool broadcast = std::ranges::find(view.strides, 0) != view.strides.end();
  if (!broadcast || !wanted.summary || !wanted.hash) return for_each_sign(view, wanted, visit);
  // In a broadcast tensor, the summary reads each stored number once, but the hash must visit every
  // repetition. They get separate passes so that asking for the hash cannot change the rounding of
  // the summary.
  for_each_sign(view, {.summary = true}, visit);
  for_each_sign(view, {.hash = true, .sketch = wanted.sketch}, visit);
}

}  // namespace simple_trace::values
