#pragma once

#include <cstdint>

#include "session/thread_state.h"

// `this_thread` and NoTraceGuard must follow a thread into the work that it launches, on autograd's
// threads or through at::launch and torch.jit.fork. torch copies thread-local RecordFunction
// callbacks to such work, so a thread is tagged with a callback that never fires.
namespace simple_trace::capture {

uint64_t tag_thread();
std::vector<uint64_t> thread_tags();
// The last of those, or 0.
uint64_t newest_thread_tag();

void mute_launched_work(bool muted);
// Whether a NoTraceGuard lives on this thread, or on the thread that launched its current work.
bool is_muted(const ThreadState& thread);

}  // namespace simple_trace::capture
