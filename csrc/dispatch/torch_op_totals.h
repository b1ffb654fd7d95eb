#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "values/figures.h"

// Totals by ordinary torch ops, none of which needs float64 unless the tensor has it.
namespace simple_trace::dispatch {

// How much work a summary is worth. A small tensor is sent whole, and so is always exact.
enum class Effort : uint8_t {
  Extremes,  // one launch: min and max, or that the tensor is not finite
  Quick,     // three: all figures, unless the tensor is not finite or its squares leave the range
  Exact,     // some twenty
};

// A contiguous tensor on the device, and how to add its bytes to the totals once they are here.
struct Outcome {
  using Add = std::function<void(const std::byte*, values::Totals&)>;

  at::Tensor tensor;
  Add add;
};

// Queues the ops on the current stream. Call it under OwnOps.
std::vector<Outcome> queue_totals(const at::Tensor& tensor, values::Wanted wanted, Effort effort);

}  // namespace simple_trace::dispatch
