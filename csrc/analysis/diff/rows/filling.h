#pragma once

#include <filesystem>

#include "analysis/diff/compare.h"
#include "analysis/diff/rows/census.h"
#include "analysis/diff/rows/pools.h"

namespace simple_trace::analysis::diff {

// Reads both runs and puts their rows in their pools. It may stop after some steps of training, to
// save memory. It then returns how many, and otherwise UINT64_MAX.
uint64_t fill(Pools& pools, const std::array<std::filesystem::path, 2>& paths, const Census& census,
              const Request& request, Comparison& comparison);

}  // namespace simple_trace::analysis::diff
