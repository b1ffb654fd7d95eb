#pragma once

#include <memory>
#include <vector>

#include "analysis/analysis.h"

namespace simple_trace::analysis {

// An analysis that runs several others as its rules, each on the recordings that have its data.
// Certain findings come first, and otherwise they are in the order of the rules.
std::unique_ptr<Analysis> make_check(const std::vector<const Kind*>& rules);

}  // namespace simple_trace::analysis
