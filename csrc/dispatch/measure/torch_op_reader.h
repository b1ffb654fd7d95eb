#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <functional>
#include <vector>

#include "dispatch/measure/device_reader.h"
#include "values/figures.h"

// Computes totals with ordinary torch ops, none of which needs float64 unless the tensor has it.
namespace simple_trace::dispatch {

// How much work a summary is worth. A small tensor is sent whole, and so is always exact.
enum class Effort : uint8_t {
  Extremes,  // one launch: min and max, or that the tensor is not finite
  Quick,     // three: all figures, unless the tensor is not finite or its squares leave the range
  Exact,     // some twenty
  Boxed,     // and six more for each dimension, which find the box
};

// A contiguous tensor on the device, and how to add its bytes to the totals once they are here.
struct Outcome {
  using Add = std::function<void(const std::byte*, values::Totals&)>;

  at::Tensor tensor;
  Add add;
};

// Queues the ops on the current stream. Call it under OwnOps.
std::vector<Outcome> queue_totals(const at::Tensor& tensor, values::Wanted wanted, Effort effort);

// The reason to give for the figures that are missing because a reader threw this error.
values::Gap gap_after(const std::exception& error);

// Reads tensors on any accelerator with ordinary torch ops. It is used by one thread at a time.
class TorchOpReader {
 public:
  explicit TorchOpReader(c10::Device device);

  // Queues the work on the current stream. With `learns`, once a tensor has not been finite, or
  // Effort::Quick has failed for it, later tensors of that size and dtype get Effort::Boxed.
  std::shared_ptr<values::Parcel> read(std::span<TensorRequest> requests, Symbol device_name,
                                       bool learns,
                                       std::function<bool(values::Wait)> finish_stream);
  values::Inbox& inbox() { return inbox_; }

 private:
  at::Tensor memory_;  // a stamp for the device to copy, and then the inbox
  values::Inbox inbox_;
  std::array<std::atomic<bool>, 4096> needs_care_{};  // by a hash of size and dtype
};

}  // namespace simple_trace::dispatch
