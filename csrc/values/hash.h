#pragma once

#include <cstdint>

// A tensor's hash is the sum, modulo 2^64, of mix(bits ^ position_key(index)) over its numbers in
// logical order. Because it is a sum, it does not depend on the strides, on how the work is divided
// among threads, or on the device. Recordings hold these hashes, so the definition must never
// change.
namespace simple_trace::values {

inline constexpr uint64_t kPositionStep = 0x9e3779b97f4a7c15;

// The SplitMix64 finaliser.
inline constexpr int kMixShifts[] = {30, 27, 31};
inline constexpr uint64_t kMixFactors[] = {0xbf58476d1ce4e5b9, 0x94d049bb133111eb};

constexpr uint64_t position_key(uint64_t index) {
  return (index + 1) * kPositionStep;
}

[[gnu::always_inline]] constexpr uint64_t mix(uint64_t x) {
  x = (x ^ (x >> kMixShifts[0])) * kMixFactors[0];
  x = (x ^ (x >> kMixShifts[1])) * kMixFactors[1];
  return x ^ (x >> kMixShifts[2]);
}

}  // namespace simple_trace::values
