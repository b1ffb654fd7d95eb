#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <optional>

#include "stats/kernels.h"
#include "stats/passes.h"
#include "stats/tensor_stats.h"

namespace simple_trace::stats {

// Runs task(0) to task(count - 1), in any order and on any threads.
using ParallelFor = void (*)(int64_t count, const std::function<void(int64_t)>& task);

// Thrown if a view is marked `may_be_gone` and reading its memory faults.
struct MemoryGone : std::exception {};

// Reads a finite tensor once, without copying it. The result does not depend on `parallel_for`,
// which may be null.
Totals measure(const StridedView& view, Wanted wanted, ParallelFor parallel_for = nullptr,
               const Kernels& kernels = supported_kernels().front());

// The totals of `count` zeros, computed without reading any memory. Returns nothing if rows are
// wanted.
std::optional<Totals> totals_of_zeros(int64_t count, Wanted wanted);

}  // namespace simple_trace::stats
