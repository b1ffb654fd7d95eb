#pragma once

#include "analysis/analysis.h"

namespace simple_trace::analysis {

// The rule "error": what ended a program, or each process of a job. docs/findings.md gives the
// rules.
extern const Kind kErrors;

}  // namespace simple_trace::analysis
