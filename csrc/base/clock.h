#pragma once

#include <chrono>
#include <cstdint>
#include <ctime>

#include "base/lasting.h"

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
  static constexpr auto read = [](auto time) {
    return std::chrono::nanoseconds(time.time_since_epoch()).count();
  };
  const int64_t offset = lasting([] {
    return read(std::chrono::system_clock::now()) - read(std::chrono::steady_clock::now());
  });
  return offset + read(std::chrono::steady_clock::now());
}

}  // namespace simple_trace
