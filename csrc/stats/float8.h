#pragma once

#include <array>
#include <cmath>
#include <limits>

#include "stats/scalar.h"

namespace simple_trace::stats {

inline float float8_magnitude(int bits, int mantissa_bits, int bias) {
  const int exponent = bits >> mantissa_bits;
  const int mantissa = bits & ((1 << mantissa_bits) - 1);
  if (exponent == 0) return ldexpf(static_cast<float>(mantissa), 1 - bias - mantissa_bits);
  return ldexpf(static_cast<float>(mantissa + (1 << mantissa_bits)),
                exponent - bias - mantissa_bits);
}

// Inline, because the CUDA kernel uses it too.
inline float decode_float8(Scalar format, int bits) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const int low = bits & 0x7f;
  const float sign = bits == low ? 1.0F : -1.0F;
  switch (format) {
    case Scalar::Float8E4M3Fn: return low == 0x7f ? nan : sign * float8_magnitude(low, 3, 7);
    case Scalar::Float8E4M3Fnuz: return bits == 0x80 ? nan : sign * float8_magnitude(low, 3, 8);
    case Scalar::Float8E5M2Fnuz: return bits == 0x80 ? nan : sign * float8_magnitude(low, 2, 16);
    case Scalar::Float8E5M3Fnu: return bits == 0xff ? nan : float8_magnitude(bits, 3, 15);
    case Scalar::Float8E8M0Fnu: return bits == 0xff ? nan : ldexpf(1.0F, bits - 127);
    default:
      if (low == 0x7c) return sign * std::numeric_limits<float>::infinity();
      return low > 0x7c ? nan : sign * float8_magnitude(low, 2, 15);
  }
}

// The value of each of the 256 bit patterns of an 8-bit float format.
const std::array<float, 256>& float8_values(Scalar format);

}  // namespace simple_trace::stats
