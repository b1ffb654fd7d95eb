#pragma once

#include <filesystem>

#include "diff/compare.h"
#include "diff/rows/pools.h"
#include "diff/rows/shape_counts.h"

namespace simple_trace::diff {

// Reads both runs and puts their rows in their pools. It may stop after some steps of training, to
// save memory. It then returns how many, and otherwise UINT64_MAX.
uint64_t fill(Pools& pools, const std::array<std::filesystem::path, 2>& paths,
              const ShapeCounts& shape_counts, const CompareOptions& options,
              Comparison& comparison);

}  // namespace simple_trace::diff
