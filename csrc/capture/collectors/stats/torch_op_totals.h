#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <vector>

#include "stats/tensor_stats.h"

// Computes totals with ordinary torch ops, none of which needs float64 unless the tensor has it.
namespace simple_trace::capture {

// How much work a summary is worth. A small tensor is sent whole, and so is always exact.
enum class Effort : uint8_t {
  Extremes,  // one launch: min and max, or that the tensor is not finite
  Quick,  // three: all statistics, unless the tensor is not finite or its squares leave the range
  Exact,  // some twenty
  Boxed,  // and six more for each dimension, which find the box
};

// A contiguous tensor on the device, and how to add its bytes to the totals once they are here.
struct QueuedResult {
  using Add = std::function<void(const std::byte*, stats::Totals&)>;

  at::Tensor tensor;
  Add add;
};

// Queues the ops on the current stream. Call it under OwnOps.
std::vector<QueuedResult> queue_totals(const at::Tensor& tensor, stats::Wanted wanted,
                                       Effort effort);

// Whether queue_joined_summaries() takes it.
bool can_be_joined(const at::Tensor& tensor, Effort effort);
// The same as queue_totals() for each of many tensors of one dtype, but with one launch more than
// a single tensor takes, and with a copy of them all.
std::vector<std::vector<QueuedResult>> queue_joined_summaries(std::span<const at::Tensor> tensors,
                                                              Effort effort);

}  // namespace simple_trace::capture
