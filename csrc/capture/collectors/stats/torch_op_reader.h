#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>

#include "capture/collectors/stats/device_reader.h"
#include "stats/tensor_stats.h"

namespace simple_trace::capture {

// The reason to give for the statistics that are missing because a reader threw this error.
stats::Gap gap_after(const std::exception& error);

// Reads tensors on any accelerator with ordinary torch ops. Threads may use it at the same time.
class TorchOpReader {
 public:
  explicit TorchOpReader(c10::Device device);

  // Queues the work on the current stream. With `learns`, once a tensor has not been finite, or
  // Effort::Quick has failed for it, later tensors of that size and dtype get Effort::Boxed.
  std::shared_ptr<stats::PendingRead> read(std::span<TensorRequest> requests, Symbol device_name,
                                           bool learns, stats::ReadStream stream);
  stats::ResultRing& ring() { return ring_; }

 private:
  at::Tensor memory_;  // a stamp for the device to copy, and then the result ring
  stats::ResultRing ring_;
  std::array<std::atomic<bool>, 4096> needs_care_{};  // by a hash of size and dtype
};

}  // namespace simple_trace::capture
