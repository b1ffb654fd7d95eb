#pragma once

#include <filesystem>

#include "diff/compare.h"
#include "diff/rows/shape_counts.h"
#include "diff/similarity.h"

namespace simple_trace::diff {

// For Needs::wants_rows_of. What an optimizer computes has the same shapes however the data were
// grouped, and a view says something new only if it leaves some values out.
inline bool compares_rows_of(const Call& call, const TensorInfo& result) {
  return call.where.phase != Phase::Optimizer &&
         (!call.op->is(Op::kView) || call.op->is(Op::kBringsData) || !result.fills_storage);
}

// Compares two runs that group their data differently, such as a cached decode and a full pass.
// Both recordings must have `rows`. Final results decide whether the runs differ, and rows where.
Comparison compare_rows(const std::array<std::filesystem::path, 2>& paths,
                        const ShapeCounts& shape_counts, Tolerance tolerance,
                        const CompareOptions& options);

}  // namespace simple_trace::diff
