#pragma once

#include <cstdint>

#include "session/thread_state.h"

// Kernels on the CPU, such as oneDNN's convolutions, take memory from torch's allocator with no op,
// and free it before they return. Only a stand-in for that allocator can see it.
namespace simple_trace::dispatch {

// The first call installs the stand-in, which passes everything on, and stays. A program that has
// set an allocator of its own keeps that, and then no scratch memory is seen.
void begin_counting_scratch(ThreadState& thread);
// How much more this thread had allocated at some moment since then than it has now.
int64_t end_counting_scratch(ThreadState& thread);

}  // namespace simple_trace::dispatch
