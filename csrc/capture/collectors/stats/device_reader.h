#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

#include "base/symbol.h"
#include "event/consumer.h"
#include "stats/result_ring.h"

namespace simple_trace::capture {

// A plain, readable tensor on an accelerator.
struct TensorRequest {
  at::Tensor tensor;
  stats::Wanted wanted;  // a reader may cut this down for a suspect
  stats::Role role;
  stats::Gap gap = stats::Gap::None;  // set if it will not be read
};

// The pending read has totals for each request, and is null if none is read.
struct QueuedRead {
  stats::ResultRing* ring = nullptr;  // null if the pending read is complete already
  std::shared_ptr<stats::PendingRead> pending;
};

// Queues the reading of tensors on one device's current stream. Any with Role::Suspect must come
// last. It uses the tracer's CUDA kernel if it can, and otherwise torch's own ops, or a copy to the
// host if the backend lacks events or pinned memory.
QueuedRead read_on_device(std::span<TensorRequest> requests, Symbol device_name,
                          const Needs& needs);

}  // namespace simple_trace::capture
