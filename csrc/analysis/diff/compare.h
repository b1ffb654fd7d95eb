#pragma once

#include <functional>

#include "analysis/diff/graph.h"
#include "recording/read/reader.h"

// Finds where two runs part. docs/diff.md gives the rules.
namespace simple_trace::analysis::diff {

// Reads both to their ends, in bounded memory, calling `tick` as it goes. With an `rtol` of 0 the
// comparison is exact.
Comparison compare(recording::Reader& a, recording::Reader& b, double rtol,
                   const std::function<void()>& tick);

}  // namespace simple_trace::analysis::diff
