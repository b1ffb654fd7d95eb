#pragma once

#include "analysis/diff/compare.h"
#include "analysis/diff/rows/census.h"

namespace simple_trace::analysis::diff {

// Pairs the calls of two runs in order, and compares each pair. `comparison` must have its
// evidence. Every call is counted in `census`.
void compare_in_order(recording::Reader& a, recording::Reader& b, const Request& request,
                      Census& census, Comparison& comparison);

}  // namespace simple_trace::analysis::diff
