#pragma once

#include <span>

#include "capture/collectors/stats/device_reader.h"

// A backend that is still being written has few kernels, and those may be wrong. So its tensors are
// copied to the host, as Tensor.cpu() does, and read there while the program waits.
namespace simple_trace::capture {

// Whether it lacks events or pinned memory.
bool needs_blocking_copies(const c10::Stream& stream);

// The pending read is complete at once.
std::shared_ptr<stats::PendingRead> read_by_copying(std::span<TensorRequest> requests,
                                                    Symbol device_name);

}  // namespace simple_trace::capture
