#pragma once

#include <cstdint>
#include <optional>

#include "values/figures.h"

namespace simple_trace::values {

// The totals of that many numbers whose bits are all zero, without reading any. Empty if their hash
// is wanted and they are so many that reading them on their device is quicker.
std::optional<Totals> totals_of_zeros(int64_t count, Wanted wanted);

}  // namespace simple_trace::values
