#pragma once

#include <string>

#include "diff/similarity.h"

namespace simple_trace::diff {

// A tolerance that allows for the rounding of some dtypes or devices.
struct Rounding {
  double rtol = 0;
  std::string reason{};  // the op that calls for it, with its dtypes and devices

  // Rounding that flips a ReLU or a maximum hardly changes its result, but it does its gradient.
  [[nodiscard]] Tolerance tolerance() const { return {rtol, /*factor_for_gradients=*/5}; }
};

// Each raises `rounding` if it is too small for this pair of calls. The first does so only if their
// dtypes or kinds of device differ, and the second only if they compute in less than 32 bits.
void allow_for_other_types(const Node& a, const Node& b, Rounding& rounding);
void allow_for_other_shapes(const Node& a, const Node& b, Rounding& rounding);

}  // namespace simple_trace::diff
