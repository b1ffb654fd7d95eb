#pragma once

#include "analysis/analysis.h"

namespace simple_trace::analysis {

// The rules "collective" and "hang", which need the recordings of a job's ranks side by side.
// docs/findings.md gives the rules.
extern const Kind kRanks;

}  // namespace simple_trace::analysis
