#pragma once

#include <map>

#include "base/sweep.h"
#include "event/call.h"

namespace simple_trace::model {

// A value for each thread. An entry whose is_idle() is true may be dropped.
template <class State>
class ThreadSlot {
 public:
  State& operator[](const ThreadId& thread) {
    if (last_ != nullptr && last_->first == thread) [[likely]]
      return last_->second;
    sweeper_.make_room(states_, [](const auto& entry) { return entry.second.is_idle(); });
    last_ = &*states_.try_emplace(thread).first;
    return last_->second;
  }

  ThreadSlot() = default;
  ThreadSlot(ThreadSlot&&) = default;
  ThreadSlot& operator=(ThreadSlot&&) = default;

 private:
  std::map<ThreadId, State> states_;
  std::pair<const ThreadId, State>* last_ = nullptr;
  Sweeper sweeper_;
};

// On whose behalf an op runs. Only the values of the program's ops are evidence.
enum class Owner : uint8_t {
  Program,
  // One of torch's kernels called it internally, with scratch buffers that may hold garbage. The
  // kernel's own results show what came of it.
  Kernel,
  // A collective's backend runs it on a thread of its own, in no fixed order.
  Backend,
};

// Follows how the calls of one process nest. Give it each call when it begins and when it ends.
class Nesting {
 public:
  Owner begin(const Call& call);
  Owner end(const Call& call);
  // The op and index of the top-level call around `call`, or null if it is top-level itself.
  const Call* outermost(const Call& call);

 private:
  struct Thread {
    Call outermost;             // its op is null between top-level calls
    uint32_t kernel_depth = 0;  // calls this deep or deeper are inside a kernel; 0 for none

    [[nodiscard]] bool is_idle() const { return outermost.op == nullptr && kernel_depth == 0; }
    [[nodiscard]] bool is_in_kernel(const Call& call) const {
      return kernel_depth != 0 && call.depth >= kernel_depth;
    }
  };

  [[nodiscard]] Owner program_or_backend(const Call& call) const;

  ThreadSlot<Thread> threads_;
  bool program_runs_collectives_ = false;
};

}  // namespace simple_trace::model
