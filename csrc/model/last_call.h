#pragma once

#include <algorithm>
#include <utility>

#include "event/call.h"

namespace simple_trace::model {

// Follows what one process did last, leaving out the threads of libraries such as gloo.
class LastCall {
 public:
  void begin(const Call& call) {
    follow(call);
    collectives_ += call.group.name.empty() ? 0 : 1;
    // A device only queues a collective, so the host waits in a later op that needs its result.
    const bool may_wait = !call.group.name.empty() || call.op->has(Fact::Syncs, Fact::Waits);
    // The first collective waits for ranks that are still starting.
    if (may_wait && collectives_ > 1) waits_since_ns_ = call.time_ns;
  }

  void end(const Call& call) {
    if (call.index != call_.index || call.thread != call_.thread) return;
    has_ended_ = true;
    if (call.duration_ns != kUntimed) latest_ns_ = call.time_ns + call.duration_ns;
  }

  // The top-level call, without its values, or null if there was none.
  [[nodiscard]] const Call* call() const { return call_.op != nullptr ? &call_ : nullptr; }
  [[nodiscard]] bool has_ended() const { return has_ended_; }
  // When it ended, or else when it began.
  [[nodiscard]] int64_t latest_ns() const { return latest_ns_; }
  [[nodiscard]] bool has_made_collectives() const { return collectives_ > 0; }
  // From the start of a call that may wait for other ranks to the next call.
  [[nodiscard]] int64_t longest_wait_ns() const { return longest_wait_ns_; }

 private:
  void follow(const Call& call) {
    if (call.depth > 0 || call.op->has(Fact::Bookkeeping)) return;
    const bool is_programs = call.thread.tid == call.thread.pid || call.where.site->is_programs() ||
                             call.where.phase == Phase::Backward;
    if (!is_programs && call_.op != nullptr && call.thread != call_.thread) return;
    call_.take_head_of(call);
    latest_ns_ = call.time_ns;
    has_ended_ = false;
    if (waits_since_ns_ != 0)
      longest_wait_ns_ =
          std::max(longest_wait_ns_, call.time_ns - std::exchange(waits_since_ns_, 0));
  }

  Call call_;
  int64_t latest_ns_ = 0;
  bool has_ended_ = false;
  uint64_t collectives_ = 0;
  int64_t waits_since_ns_ = 0;
  int64_t longest_wait_ns_ = 0;
};

}  // namespace simple_trace::model
