#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// A row is a vector along a tensor's last axis, and its fingerprint is four signed sums. The number
// in column c goes to sum c % 4, with the sign that a sketch gives to index c. So a row has the
// same fingerprint in a tensor of any shape. Recordings hold fingerprints, so the definition must
// never change.
namespace simple_trace::stats {

inline constexpr size_t kRowSums = 4;
// The most rows that the results of one call have fingerprints for, which is a megabyte of them.
inline constexpr int64_t kMostRows = 1 << 16;

using RowSums = std::array<float, kRowSums>;

}  // namespace simple_trace::stats
