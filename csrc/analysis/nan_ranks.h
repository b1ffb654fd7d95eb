#pragma once

#include <span>
#include <vector>

#include "analysis/nan_search.h"

namespace simple_trace::analysis {

// The findings of all the processes of a job, earliest first. What one received through a
// collective is traced to the rank that sent it. Collectives are matched by their order, not by
// clocks.
std::vector<Finding> findings_across_ranks(std::span<const NanSearch* const> processes);

}  // namespace simple_trace::analysis
