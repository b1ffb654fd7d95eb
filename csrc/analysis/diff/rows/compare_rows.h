#pragma once

#include <filesystem>

#include "analysis/diff/compare.h"
#include "analysis/diff/rows/census.h"

namespace simple_trace::analysis::diff {

// Compares two runs that group their data differently, such as a cached decode and a full pass.
// Both recordings must have `rows`. Final results decide whether the runs differ, and rows where.
Comparison compare_rows(const std::array<std::filesystem::path, 2>& paths, const Census& census,
                        const Request& request);

}  // namespace simple_trace::analysis::diff
