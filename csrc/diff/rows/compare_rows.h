#pragma once

#include <filesystem>

#include "diff/compare.h"
#include "diff/rows/shape_counts.h"

namespace simple_trace::diff {

// Compares two runs that group their data differently, such as a cached decode and a full pass.
// Both recordings must have `rows`. Final results decide whether the runs differ, and rows where.
Comparison compare_rows(const std::array<std::filesystem::path, 2>& paths,
                        const ShapeCounts& shape_counts, const Request& request);

}  // namespace simple_trace::diff
