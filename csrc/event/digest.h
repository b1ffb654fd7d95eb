#pragma once

#include <cstdint>
#include <vector>

#include "base/symbol.h"

namespace simple_trace {

// The part of a value that changes from step to step: a tensor's storage with the name that it
// has, or the bits of a float.
struct Operand {
  uint64_t number = 0;
  Symbol parameter{};  // see TensorInfo for these two
  Symbol role{};
};

// One multiplication takes in two words, as in wyhash.
[[gnu::always_inline]] inline uint64_t extend_hash(uint64_t hash, uint64_t word,
                                                   uint64_t other = 0) {
  const __uint128_t product = static_cast<__uint128_t>(hash ^ word) * (0x9e3779b97f4a7c15 ^ other);
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// Stands for a call's arguments or its results, and is much quicker to make than their Values. Two
// lists with the same hash differ only in their operands.
struct Digest {
  static constexpr uint64_t kOfNothing = 0x243f6a8885a308d3;

  uint64_t hash = kOfNothing;
  std::vector<Operand> operands;  // one for each tensor and each float, in order
};

}  // namespace simple_trace
