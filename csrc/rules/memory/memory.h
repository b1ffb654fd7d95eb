#pragma once

#include "analysis/analysis.h"

namespace simple_trace::analysis {

// Each device's peak of memory, what was alive then, and what grows. See docs/memory.md.
extern const Kind kMemory;

}  // namespace simple_trace::analysis
