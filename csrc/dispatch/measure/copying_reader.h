#pragma once

#include <span>

#include "dispatch/measure/device_reader.h"

// A backend in its first weeks has few kernels, and those may be wrong. So its tensors are copied
// to the host, as Tensor.cpu() does, and read there while the program waits.
namespace simple_trace::dispatch {

// Whether it lacks events or pinned memory.
bool is_young_backend(const c10::Stream& stream);

// The parcel is complete at once.
std::shared_ptr<values::Parcel> read_by_copying(std::span<TensorRequest> requests,
                                                Symbol device_name);

}  // namespace simple_trace::dispatch
