#pragma once

#include <cstdint>
#include <functional>

namespace simple_trace::dispatch {

// A values::ParallelFor on torch's own intra-op threads.
void run_on_torch_threads(int64_t count, const std::function<void(int64_t)>& task);

}  // namespace simple_trace::dispatch
