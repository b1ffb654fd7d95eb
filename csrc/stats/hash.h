#pragma once

#include <cstdint>

#include "base/mix.h"

// A tensor's hash is the sum, modulo 2^64, of hash_term() over its numbers in logical order.
// Because it is a sum, it does not depend on the strides, on how the work is divided among threads,
// or on the device. The numbers are taken in groups of sixteen, and a term has one factor for its
// group and one for its place there. So a processor needs a single 32-bit multiplication for each
// number, and applies the places' factors at the end. Recordings hold these hashes, so another
// definition needs another version of the format.
namespace simple_trace::stats {

inline constexpr uint64_t kPositionStep = 0x9e3779b97f4a7c15;
inline constexpr uint32_t kHashGroup = 16;

constexpr uint64_t position_key(uint64_t index) {
  return (index + 1) * kPositionStep;
}

// MurmurHash3's finaliser gives different groups different factors. The top bit keeps them from 0.
inline constexpr uint32_t kGroupBit = 0x80000000;
inline constexpr int kGroupShifts[] = {16, 13, 16};
inline constexpr uint32_t kGroupFactors[] = {0x85ebca6b, 0xc2b2ae35};

[[gnu::always_inline]] constexpr uint32_t group_factor(uint64_t group) {
  uint32_t x = static_cast<uint32_t>(group) | kGroupBit;
  x = (x ^ (x >> kGroupShifts[0])) * kGroupFactors[0];
  x = (x ^ (x >> kGroupShifts[1])) * kGroupFactors[1];
  return x ^ (x >> kGroupShifts[2]);
}

constexpr uint64_t place_factor(uint64_t index) {
  return mix(position_key(index % kHashGroup)) | 1;
}

// The product would lose the top bits of a 64-bit number, so they are spread first.
template <class Bits>
[[gnu::always_inline]] constexpr uint64_t hashed_word(Bits bits) {
  return sizeof(Bits) == 8 ? mix(bits) : bits;
}

// A zero has the same term wherever it is.
inline constexpr uint64_t kTermOfZero = kPositionStep;

template <class Bits>
constexpr uint64_t hash_term(Bits bits, uint64_t index) {
  return hashed_word(bits) * group_factor(index / kHashGroup) * place_factor(index) + kTermOfZero;
}

}  // namespace simple_trace::stats
