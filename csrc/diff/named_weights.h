#pragma once

#include <unordered_map>

#include "diff/comparison.h"

namespace simple_trace::diff {

// Compares the weights that two runs of one model begin with by their names, so that it does not
// matter whether the calls that use them can be paired.
class NamedWeights {
 public:
  explicit NamedWeights(Tolerance tolerance) : tolerance_(tolerance) {}

  void add(size_t side, const Node& node);

  std::optional<Difference> first_difference;

 private:
  struct Use {
    StatePtr weight;
    CallId call;
    bool is_seen = false;
  };

  Tolerance tolerance_;
  std::unordered_map<uint32_t, std::array<Use, 2>> first_uses_;  // by name
};

}  // namespace simple_trace::diff
