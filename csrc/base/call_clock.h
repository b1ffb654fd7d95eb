#pragma once

#include <algorithm>
#include <cstdint>

namespace simple_trace {

// now_ns() for one thread, at a third of the cost. It asks the system about every 100 us, and in
// between goes by the processor's time stamp counter, if Linux trusts that too.
class CallClock {
 public:
  [[gnu::always_inline]] int64_t now_ns() {
    const uint64_t elapsed = ticks() - latest_.ticks;
    const int64_t time_ns =
        elapsed < usable_ticks_
            ? latest_.time_ns + static_cast<int64_t>(elapsed * ns_per_tick_ >> kFractionBits)
            : ask_system();
    return last_ns_ = std::max(last_ns_, time_ns);
  }

 private:
  static constexpr int kFractionBits = 32;

  struct Reading {
    uint64_t ticks = 0;
    int64_t time_ns = 0;
  };

  static uint64_t ticks() {
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    return 0;
#endif
  }
  int64_t ask_system();

  Reading latest_;
  uint64_t usable_ticks_ = 0;  // after `latest_`
  uint64_t ns_per_tick_ = 0;
  int64_t last_ns_ = 0;
  Reading calibrated_;  // when `ns_per_tick_` was last worked out
};

}  // namespace simple_trace
