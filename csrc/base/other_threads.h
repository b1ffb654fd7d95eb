#pragma once

#include <chrono>
#include <functional>

namespace simple_trace {

// Waits until each other thread that is busy now has gone to sleep or has had `cpu_time` more on a
// processor, but for no longer than `longest`. It returns at once if they are all asleep.
void let_busy_threads_run(std::chrono::nanoseconds cpu_time, std::chrono::nanoseconds longest);

// For work that may never end. Returns false, and abandons the thread, once `timeout` has run out.
// An exception from the work is thrown again here.
bool finish_on_another_thread(std::function<void()> work, std::chrono::nanoseconds timeout);

}  // namespace simple_trace
