#pragma once

#include <cstdint>

#include "stats/cuda/launch.h"

namespace simulated_gpu {

// Runs the tracer's kernel from its own source: one block after another, in a shuffled order, with
// a fiber for each thread. Call it from one thread only.
void run_tracers_kernel(uint32_t blocks, uint32_t threads,
                        const simple_trace::stats::cuda::Launch& launch);

}  // namespace simulated_gpu
