#pragma once

#include <cstdint>

// `this_thread` follows a thread into the work it launches: autograd's threads, at::launch and
// torch.jit.fork. Those inherit its thread-local RecordFunction callbacks, so the mark is one that
// never fires.
namespace simple_trace::dispatch {

uint64_t mark_thread();
bool thread_has_mark(uint64_t mark);

}  // namespace simple_trace::dispatch
