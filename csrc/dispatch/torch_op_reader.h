#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>

#include "dispatch/device_reader.h"

namespace simple_trace::dispatch {

// What an exception from a reader means for its tensors.
values::Gap gap_after(const std::exception& error);

// Reads tensors on any accelerator with ordinary torch ops. It is used by one thread at a time.
class TorchOpReader {
 public:
  explicit TorchOpReader(c10::Device device);

  // Queues the work on the current stream. If it `learns`, then tensors like one
  // that the quick way could not summarise get the slow, exact way from then on.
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
