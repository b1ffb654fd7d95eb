#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

#include "base/symbol.h"
#include "event/consumer.h"
#include "values/inbox.h"

namespace simple_trace::dispatch {

// A plain, readable tensor on an accelerator.
struct TensorRequest {
  at::Tensor tensor;
  values::Wanted wanted;  // a reader may cut this down for a suspect
  values::Role role;
  values::Gap gap = values::Gap::None;  // set if it will not be read
};

// The parcel has totals for each request, and is null if none is read.
struct Sent {
  values::Inbox* inbox = nullptr;  // null if the parcel is complete already
  std::shared_ptr<values::Parcel> parcel;
};

// Queues the reading of tensors on one device's current stream. Any with Role::Suspect must come
// last. It uses the tracer's CUDA kernel if it can, and otherwise torch's own ops, or on a young
// backend a copy.
Sent read_on_device(std::span<TensorRequest> requests, Symbol device_name, const Needs& needs);

}  // namespace simple_trace::dispatch
