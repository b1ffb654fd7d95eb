#pragma once

#include <optional>

#include "diff/graph.h"

namespace simple_trace::diff {

// A number that stands for a tensor's values in both runs: its hash, or with Evidence::Sketches a
// hash of its sketch and its extremes.
std::optional<uint64_t> fingerprint_of(const stats::TensorStats& stats, Evidence evidence);

// Whether the hash shows that some of a tensor's `size` numbers are not zero.
bool has_other_than_zeros(uint64_t hash, int64_t size, bool is_old_hash);

}  // namespace simple_trace::diff
