#pragma once

#include <cstdint>
#include <optional>

#include "values/figures.h"

namespace simple_trace::values {

// The totals of `count` zeros, computed without reading any memory. Returns nothing if the hash is
// wanted and there are so many that reading them on their device would be quicker.
std::optional<Totals> totals_of_zeros(int64_t count, Wanted wanted);

}  // namespace simple_trace::values
