#pragma once

namespace simple_trace::capture {

// GNU OpenMP hangs in a child whose parent had started its pool. The program itself may never have
// started it, so the tracer shuts it down before a fork; it restarts when next needed.
// Do not hold process::mutex(), which the threads take as they end.
void stop_thread_pool();

}  // namespace simple_trace::capture
