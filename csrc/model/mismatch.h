#pragma once

#include <optional>
#include <vector>

#include "model/job.h"

namespace simple_trace::model {

// The first collective of a group on which its ranks disagree.
struct Mismatch {
  struct Side {
    std::vector<int> ranks;
    std::optional<Call> call;  // none if these ranks exited without it
  };

  const Group* group;
  uint64_t ordinal;
  std::vector<Side> sides;  // the smallest first
  bool certain;
  bool is_of_sizes = false;  // in an all-to-all

  [[nodiscard]] std::string text_of(const Call& call) const {
    return collective_text(call) + (is_of_sizes ? exchange_text(call, group->ranks.size()) : "");
  }
};

// At most one for each group.
std::vector<Mismatch> find_mismatches(const Job& job);

}  // namespace simple_trace::model
