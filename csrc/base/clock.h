#pragma once

#include <chrono>
#include <cstdint>

namespace simple_trace {

// Nanoseconds since the epoch, on a clock that never jumps.
inline int64_t now_ns() {
  const auto read = [](auto time) {
    return std::chrono::nanoseconds(time.time_since_epoch()).count();
  };
  static const int64_t offset =
      read(std::chrono::system_clock::now()) - read(std::chrono::steady_clock::now());
  return offset + read(std::chrono::steady_clock::now());
}

}  // namespace simple_trace
