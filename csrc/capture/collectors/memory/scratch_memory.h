#pragma once

#include <cstdint>
#include <optional>

#include "capture/describe/running_call.h"

// Kernels take memory from torch's allocators with no op, as convolutions do for their workspaces.
namespace simple_trace::capture {

struct AllocatorReport {
  Symbol device{};      // empty if nothing is known
  int64_t scratch = 0;  // how much more was allocated at some moment of the call than at its end
  std::optional<int64_t> total{};  // at its end, if the allocator counts that
};

// CUDA's allocator keeps counts. The CPU's does not, so it must be made to call these two: see
// capture/intercept/redirected_calls.h.
void* counting_alloc_cpu(size_t bytes);
void counting_free_cpu(void* data);

void begin_counting_scratch(const RunningCall& running);
AllocatorReport end_counting_scratch(const RunningCall& running);

}  // namespace simple_trace::capture
