#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "analysis/nan_origin.h"

namespace simple_trace::analysis {

// The largest norm that each op of the program gave in each of its last few steps.
class NormHistory {
 public:
  void add(const Call& call, double norm);
  // The steps before the call's own, if the norm grew over them.
  [[nodiscard]] std::vector<StepNorm> growth_before(const Call& call) const;

 private:
  static constexpr size_t kSteps = 7;
  struct Recent {
    std::array<StepNorm, kSteps> norms{};
    size_t count = 0;
  };

  std::unordered_map<uint64_t, Recent> by_place_;
};

}  // namespace simple_trace::analysis
