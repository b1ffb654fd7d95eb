#pragma once

#include <cstdint>

#include "session/thread_state.h"

// asyncio runs many tasks on one thread. A guard for one thread, or a no_trace block, that begins
// in a task is a scope of that task and of those that it starts. Python keeps the numbers of a
// task's scopes in a context variable.
namespace simple_trace {

// Both are for the calling thread. With 0 for the guard, the scope is a no_trace block.
uint64_t open_task_scope(uint64_t guard);
void close_task_scope(uint64_t scope);

void follow_open_scopes(ThreadState& thread);
// Switches to the scopes of the running task. It may need Python's lock, so hold no other.
inline void follow_task(ThreadState& thread) {
  if (thread.has_task_scopes) [[unlikely]]
    follow_open_scopes(thread);
}

}  // namespace simple_trace
