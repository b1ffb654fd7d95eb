#pragma once

#include <cstdint>

// `this_thread` and NoTraceGuard follow a thread into the work it launches: autograd's threads,
// at::launch and torch.jit.fork. Those inherit its thread-local RecordFunction callbacks, so each
// mark is one that never fires.
namespace simple_trace::dispatch {

uint64_t mark_thread();
bool thread_has_mark(uint64_t mark);

void mute_launched_work(bool muted);
// By a NoTraceGuard on this thread, or on the one that it is working for.
bool thread_is_muted();

}  // namespace simple_trace::dispatch
