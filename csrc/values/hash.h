#pragma once

#include <cstdint>

#include "base/mix.h"

// A tensor's hash is the sum, modulo 2^64, of mix(bits ^ position_key(index)) over its numbers in
// logical order. Because it is a sum, it does not depend on the strides, on how the work is divided
// among threads, or on the device. Recordings hold these hashes, so the definition must never
// change.
namespace simple_trace::values {

inline constexpr uint64_t kPositionStep = 0x9e3779b97f4a7c15;

constexpr uint64_t position_key(uint64_t index) {
  return (index + 1) * kPositionStep;
}

}  // namespace simple_trace::values
