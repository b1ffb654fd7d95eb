#pragma once

#include <chrono>

namespace simple_trace {

// Waits until each other thread that is busy now has gone to sleep or has had `cpu_time` more on a
// processor, but for no longer than `longest`. It returns at once if they are all asleep.
void let_busy_threads_run(std::chrono::nanoseconds cpu_time, std::chrono::nanoseconds longest);

}  // namespace simple_trace
