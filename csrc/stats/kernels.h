#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "stats/scalar.h"
#include "stats/tensor_stats.h"

namespace simple_trace::stats {

// A block is short enough to stay in the L1 cache for a second pass, and for its sums to be
// accurate in float.
inline constexpr size_t kBlockSize = 2048;

// The inner loops, compiled once for each instruction set. They all read contiguous memory.
struct Kernels {
  const char* name;
  // Adds at most kBlockSize numbers to `totals`.
  void (*summarise)(Scalar scalar, const void* data, size_t count, Totals& totals);
  // The hash of at most kBlockSize numbers whose logical indexes are `index`, `index + step`, ...
  uint64_t (*hash)(Scalar scalar, const void* data, size_t count, uint64_t index, uint64_t step);
  // Adds at most kBlockSize numbers to `rows`. They are indexed in the same way as for `hash`.
  void (*sketch)(Scalar scalar, const void* data, size_t count, uint64_t index, uint64_t step,
                 SketchRows& rows);
  // Adds `length` numbers to each of `rows`, and at most kBlockSize in all. They begin at `column`,
  // which is a multiple of kSketchSize.
  void (*add_to_rows)(Scalar scalar, const void* data, size_t length, uint64_t column,
                      std::span<RowSums> rows);
};

// The kernels for each instruction set that this processor supports, fastest first.
std::span<const Kernels> supported_kernels();

}  // namespace simple_trace::stats
