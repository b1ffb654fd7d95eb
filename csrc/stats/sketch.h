#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "stats/hash.h"

// A sketch is sixteen signed sums of a tensor's numbers. It is linear, so the distance between two
// sketches estimates the distance between their tensors. The numbers are taken in groups of
// sixteen, in logical order. Each group has a pseudo-random key. The key gives each number a sign,
// and gives the group a rotation, which decides the sum that each number is added to.
// Recordings hold sketches, so the definition must never change.
namespace simple_trace::stats {

inline constexpr size_t kSketchSize = 16;
// Larger numbers are left out, as are NaN and Inf. They are usually masks, and their sums would
// overflow.
inline constexpr float kLargestSketched = 1e30F;

using Sketch = std::array<float, kSketchSize>;

// Bit n negates the group's nth number. The four bits above those are the rotation.
constexpr uint64_t group_key(uint64_t group) {
  return mix(position_key(group));
}
constexpr size_t rotation_of(uint64_t key) {
  return (key >> kSketchSize) % kSketchSize;
}

// Partial sums, indexed by rotation and by position in the group. The rotation is applied once at
// the end, so the inner loop needs no shuffles.
struct alignas(64) SketchRows {
  std::array<Sketch, kSketchSize> by_rotation;
};

}  // namespace simple_trace::stats
