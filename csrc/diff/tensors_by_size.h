#pragma once

#include <span>
#include <unordered_map>
#include <unordered_set>

#include "diff/similarity.h"

namespace simple_trace::diff {

// Finds among a run's live tensors one with given values. The tensors must outlive it.
class TensorsBySize {
 public:
  void add(const TensorState& state) {
    fingerprints_.insert(state.fingerprint);
    if (state.known) by_size_[state.size].push_back(&state);
  }

  [[nodiscard]] bool has(const TensorState& state, Tolerance tolerance) const {
    constexpr size_t kMostTried = 1000;
    if (fingerprints_.contains(state.fingerprint)) return true;
    const auto found = by_size_.find(state.size);
    if (!state.known || found == by_size_.end()) return false;
    const auto newest = std::span(found->second).last(std::min(found->second.size(), kMostTried));
    return std::ranges::any_of(
        newest, [&](const TensorState* other) { return tolerance.accepts(state, *other); });
  }

 private:
  std::unordered_set<uint64_t> fingerprints_;
  std::unordered_map<int64_t, std::vector<const TensorState*>> by_size_;
};

}  // namespace simple_trace::diff
