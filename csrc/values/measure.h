#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "values/figures.h"
#include "values/kernels.h"
#include "values/scalar.h"

namespace simple_trace::values {

// Raw memory seen as a tensor. Strides count elements and are never negative.
struct StridedView {
  const void* data = nullptr;
  Scalar scalar = Scalar::Float32;
  std::span<const int64_t> sizes{};
  std::span<const int64_t> strides{};
  bool complex = false;  // each element is a real and an imaginary number, and counts as both
  bool conjugated = false;
  bool negated = false;
};

// Runs task(0) to task(count - 1), in any order and on any threads.
using ParallelFor = void (*)(int64_t count, const std::function<void(int64_t)>& task);

// Reads the tensor once, without copying it. The result does not depend on `parallel_for`, which
// may be null.
Totals measure(const StridedView& view, Wanted wanted, ParallelFor parallel_for = nullptr,
               const Kernels& kernels = supported_kernels().front());

}  // namespace simple_trace::values
