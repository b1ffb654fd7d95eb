#pragma once

#include <array>

#include "values/scalar.h"

namespace simple_trace::values {

// The value of each of the 256 bit patterns of an 8-bit float format.
const std::array<float, 256>& float8_values(Scalar format);

}  // namespace simple_trace::values
