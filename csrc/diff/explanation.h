#pragma once

#include <span>
#include <string>

#include "diff/comparison.h"
#include "recording/read/whole_calls.h"

namespace simple_trace::diff {

// As the JSON has it.
std::string_view kind_name(Difference::Kind kind);
// Why the two calls differ, in one line with no full stop.
std::string explanation(const Difference& difference, std::span<const recording::Excerpt> sides);

}  // namespace simple_trace::diff
