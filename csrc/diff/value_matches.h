#pragma once

#include "diff/alignment.h"

namespace simple_trace::diff {

// Whether it would be no coincidence if the other run had this value. A constant is not.
inline bool is_distinctive(const TensorState& state) {
  return state.size > 1 && state.known && !state.uninitialised &&
         (state.norm < 0 || state.min != state.max);
}

// Where two runs use different ops, or the same ones in another order, they meet again at equal
// values. This sets TensorState::is_matched for each result that has no agreeing counterpart, but
// whose value the other run computes nearby, and takes back the pairs that this shows to be wrong.
// It looks at the nodes before `end`.
void match_by_value(const Window& a, const Window& b, Match end, Tolerance tolerance,
                    std::vector<Match>& matches);

// Remembers recent values on which the runs agreed, so that computing one again changes nothing.
class AgreedValues {
 public:
  void add(const TensorState& state) { slots_[slot_of(state)] = state.fingerprint; }
  [[nodiscard]] bool contains(const TensorState& state) const {
    return is_distinctive(state) && slots_[slot_of(state)] == state.fingerprint;
  }

 private:
  static constexpr size_t kSlots = 1 << 16;
  static size_t slot_of(const TensorState& state) { return mix(state.fingerprint) % kSlots; }

  std::vector<uint64_t> slots_ = std::vector<uint64_t>(kSlots);
};

}  // namespace simple_trace::diff
