#pragma once

#include "model/failures.h"

namespace simple_trace {

// For the summary and the page: the last few ops that raised, whether or not that ended the
// program, and then those that never returned. `synced` is whether the option `sync` was on.
std::vector<Finding> failed_ops(const model::FailureLog& log, bool synced);

}  // namespace simple_trace
