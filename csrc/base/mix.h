#pragma once

#include <cstdint>

namespace simple_trace {

// Scrambles a number with the SplitMix64 finaliser. Files hold its results, so it must not change.
inline constexpr int kMixShifts[] = {30, 27, 31};
inline constexpr uint64_t kMixFactors[] = {0xbf58476d1ce4e5b9, 0x94d049bb133111eb};

[[gnu::always_inline]] constexpr uint64_t mix(uint64_t x) {
  x = (x ^ (x >> kMixShifts[0])) * kMixFactors[0];
  x = (x ^ (x >> kMixShifts[1])) * kMixFactors[1];
  return x ^ (x >> kMixShifts[2]);
}

}  // namespace simple_trace
