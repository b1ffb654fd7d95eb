#pragma once

#include <optional>
#include <vector>

#include "event/finding.h"
#include "rules/ranks/ledger.h"

namespace simple_trace::analysis::ranks {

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
};

std::optional<Mismatch> find_mismatch(const Group& group, const Ledger& ledger);
Finding mismatch_finding(const Mismatch& mismatch, const Ledger& ledger);

}  // namespace simple_trace::analysis::ranks
