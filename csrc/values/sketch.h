#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "values/hash.h"

// A sketch is sixteen signed sums of a tensor's numbers. It is linear, so the distance between two
// sketches estimates the distance between their tensors. Numbers go by groups of sixteen in logical
// order; a group's key gives each a sign, and a turn that spreads them over the sums. Recordings
// hold sketches, so the definition must never change.
namespace simple_trace::values {

inline constexpr size_t kSketchSize = 16;
// Larger numbers are left out, like NaN and Inf: they are masks, and their sums would overflow.
inline constexpr float kLargestSketched = 1e30F;

using Sketch = std::array<float, kSketchSize>;

// Bit n negates the group's nth number. The four bits above those are the turn.
constexpr uint64_t group_key(uint64_t group) {
  return mix(position_key(group));
}
constexpr size_t turn_of(uint64_t key) {
  return (key >> kSketchSize) % kSketchSize;
}

// Sums by turn and by place in the group, which spares the inner loop any shuffling.
struct alignas(64) SketchRows {
  std::array<Sketch, kSketchSize> by_turn;
};

}  // namespace simple_trace::values
