#pragma once

#include "diff/comparison.h"
#include "recording/read/reader.h"

namespace simple_trace::diff {

// For two ranks of one job: sets `first` to the first collective on which they disagree, and adds a
// note. For other recordings it does nothing.
void compare_collectives(const std::filesystem::path& a, const std::filesystem::path& b,
                         Comparison& comparison);

}  // namespace simple_trace::diff
