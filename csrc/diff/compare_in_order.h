#pragma once

#include "diff/compare.h"
#include "diff/rows/shape_counts.h"

namespace simple_trace::diff {

// Pairs the calls of two runs in order, and compares each pair. `comparison` must have its
// evidence. Every call is counted in `shape_counts`.
void compare_in_order(recording::Reader& a, recording::Reader& b, const CompareOptions& options,
                      ShapeCounts& shape_counts, Comparison& comparison);

}  // namespace simple_trace::diff
