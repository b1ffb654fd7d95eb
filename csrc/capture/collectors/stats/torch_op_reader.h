#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <functional>
#include <vector>

#include "capture/collectors/stats/device_reader.h"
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

// The reason to give for the statistics that are missing because a reader threw this error.
stats::Gap gap_after(const std::exception& error);

// Reads tensors on any accelerator with ordinary torch ops. It is used by one thread at a time.
class TorchOpReader {
 public:
  explicit TorchOpReader(c10::Device device);

  // Queues the work on the current stream. With `learns`, once a tensor has not been finite, or
  // Effort::Quick has failed for it, later tensors of that size and dtype get Effort::Boxed.
  std::shared_ptr<stats::PendingRead> read(std::span<TensorRequest> requests, Symbol device_name,
                                           bool learns,
                                           std::function<bool(stats::Wait)> finish_stream);
  stats::ResultRing& ring() { return ring_; }

 private:
  at::Tensor memory_;  // a stamp for the device to copy, and then the result ring
  stats::ResultRing ring_;
  std::array<std::atomic<bool>, 4096> needs_care_{};  // by a hash of size and dtype
};

}  // namespace simple_trace::capture
