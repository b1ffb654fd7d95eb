#pragma once

#include "stats/passes.h"
#include "stats/tensor_stats.h"

// Finds where in a tensor its NaN and Inf lie.
namespace simple_trace::stats {

// The axes along which a summary's pass goes, innermost first, before any are merged. The
// `index_step` of each is the dimension that it stands for, or kComplexParts.
Walk axes_of_summary(const StridedView& view);

// The box that spans these extents, of which there is one for each of `axes`. It covers all of each
// dimension that has no axis.
Box box_from(std::span<const int64_t> sizes, std::span<const Walk::Axis> axes,
             std::span<const Extent> extents);

// For a view that was found to hold a NaN or Inf. Returns null if another thread has since removed
// them all. Throws MemoryGone as measure() does.
std::shared_ptr<Box> find_box(const StridedView& view);

}  // namespace simple_trace::stats
