#pragma once

#include "analysis/analysis.h"

namespace simple_trace::analysis {

// The rules for faults in training that raise nothing and make no NaN. They share one reading of
// the run, so they are one analysis. docs/silent-faults.md states them.
extern const Kind kSilentFaults;

}  // namespace simple_trace::analysis
