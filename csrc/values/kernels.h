#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "values/figures.h"
#include "values/scalar.h"

namespace simple_trace::values {

// Short enough to stay in the first-level cache for a second pass, and for sums in float to be
// accurate.
inline constexpr size_t kBlockSize = 2048;

// The inner loops, compiled once for each instruction set. All read adjacent numbers.
struct Kernels {
  const char* name;
  // Adds at most kBlockSize numbers to `totals`.
  void (*summarise)(Scalar scalar, const void* data, size_t count, Totals& totals);
  // The hash of numbers whose logical indexes are `index`, `index + step`, ...
  uint64_t (*hash)(Scalar scalar, const void* data, size_t count, uint64_t index, uint64_t step);
  // Adds at most kBlockSize such numbers to `rows`.
  void (*sketch)(Scalar scalar, const void* data, size_t count, uint64_t index, uint64_t step,
                 SketchRows& rows);
};

// The sets that this processor can run, fastest first.
std::span<const Kernels> supported_kernels();

}  // namespace simple_trace::values
