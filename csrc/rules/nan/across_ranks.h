#pragma once

#include <span>
#include <vector>

#include "rules/nan/search.h"

// Puts together what the search has found in each process of a job.
namespace simple_trace::rules::nan {

struct JobHarm {
  Harm harm;
  std::vector<int> other_ranks;  // on which the same op at the same line did harm too
};

// Earliest first. Values that a rank received are traced to the rank that sent them. Collectives
// are matched by their order, not by clocks.
std::vector<JobHarm> harms_across_ranks(std::span<const NanSearch::Outcome> processes);

}  // namespace simple_trace::rules::nan
