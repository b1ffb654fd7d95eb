#pragma once

#include "analysis/analysis.h"

namespace simple_trace::analysis {

// Finds the origin of each NaN or Inf that does harm. docs/nan.md gives the rules.
extern const Kind kNanSearch;

}  // namespace simple_trace::analysis
