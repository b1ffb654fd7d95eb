#pragma once

#include <optional>
#include <span>

#include "event/finding.h"
#include "rules/ranks/ledger.h"
#include "rules/ranks/mismatches.h"

namespace simple_trace::analysis::ranks {

// Says who waits for whom, and where each rank is, if the job has stopped making progress.
std::optional<Finding> find_hang(const Ledger& ledger, std::span<const Mismatch> mismatches);

}  // namespace simple_trace::analysis::ranks
