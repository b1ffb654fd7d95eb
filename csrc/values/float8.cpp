#include "values/float8.h"

#include <cmath>
#include <limits>

namespace simple_trace::values {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

float magnitude(int bits, int mantissa_bits, int bias) {
  const int exponent = bits >> mantissa_bits;
  const int mantissa = bits & ((1 << mantissa_bits) - 1);
  if (exponent == 0) return std::ldexp(static_cast<float>(mantissa), 1 - bias - mantissa_bits);
  return std::ldexp(static_cast<float>(mantissa + (1 << mantissa_bits)),
                    exponent - bias - mantissa_bits);
}

float decode(Scalar format, int bits) {
  const int low = bits & 0x7f;
  const float sign = bits == low ? 1.0F : -1.0F;
  switch (format) {
    case Scalar::Float8E4M3Fn: return low == 0x7f ? kNan : sign * magnitude(low, 3, 7);
    case Scalar::Float8E4M3Fnuz: return bits == 0x80 ? kNan : sign * magnitude(low, 3, 8);
    case Scalar::Float8E5M2Fnuz: return bits == 0x80 ? kNan : sign * magnitude(low, 2, 16);
    case Scalar::Float8E5M3Fnu: return bits == 0xff ? kNan : magnitude(bits, 3, 15);
    case Scalar::Float8E8M0Fnu: return bits == 0xff ? kNan : std::ldexp(1.0F, bits - 127);
    default:
      if (low == 0x7c) return sign * std::numeric_limits<float>::infinity();
      return low > 0x7c ? kNan : sign * magnitude(low, 2, 15);
  }
}

}  // namespace

const std::array<float, 256>& float8_values(Scalar format) {
  constexpr int kFirst = static_cast<int>(Scalar::Float8E4M3Fn);
  constexpr int kFormats = static_cast<int>(Scalar::Float8E8M0Fnu) - kFirst + 1;
  static const auto tables = [] {
    std::array<std::array<float, 256>, kFormats> all{};
    for (int i = 0; i < kFormats; ++i) {
      for (int bits = 0; bits < 256; ++bits) {
        all[i][bits] = decode(static_cast<Scalar>(kFirst + i), bits);
      }
    }
    return all;
  }();
  return tables[static_cast<int>(format) - kFirst];
}

}  // namespace simple_trace::values
