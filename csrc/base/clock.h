#pragma once

#include <cstdint>
#include <ctime>

#include "base/leaked_singleton.h"

namespace simple_trace {

inline int64_t in_ns(const timespec& time) {
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

inline int64_t read_clock(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return in_ns(time);
}

// Nanoseconds since the epoch, on a clock that never jumps.
inline int64_t now_ns() {
  const int64_t offset =
      leaked_singleton([] { return read_clock(CLOCK_REALTIME) - read_clock(CLOCK_MONOTONIC); });
  return offset + read_clock(CLOCK_MONOTONIC);
}

}  // namespace simple_trace
