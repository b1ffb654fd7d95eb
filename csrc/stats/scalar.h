#pragma once

#include <cstddef>
#include <cstdint>

namespace simple_trace::stats {

// How the bits of one number are laid out. A complex element is two of these.
enum class Scalar : uint8_t {
  Bool,
  UInt8,
  Int8,
  Float8E4M3Fn,
  Float8E4M3Fnuz,
  Float8E5M2,
  Float8E5M2Fnuz,
  Float8E5M3Fnu,
  Float8E8M0Fnu,
  UInt16,
  Int16,
  Float16,
  BFloat16,
  UInt32,
  Int32,
  Float32,
  UInt64,
  Int64,
  Float64,
};

constexpr size_t width_of(Scalar scalar) {
  if (scalar < Scalar::UInt16) return 1;
  if (scalar < Scalar::UInt32) return 2;
  return scalar < Scalar::UInt64 ? 4 : 8;
}

constexpr bool is_float8(Scalar scalar) {
  return scalar >= Scalar::Float8E4M3Fn && scalar <= Scalar::Float8E8M0Fnu;
}

constexpr bool is_floating(Scalar scalar) {
  return is_float8(scalar) || scalar == Scalar::Float16 || scalar == Scalar::BFloat16 ||
         scalar == Scalar::Float32 || scalar == Scalar::Float64;
}

// Returns the bits of the negated number.
template <class Bits>
constexpr Bits negated_bits(Scalar scalar, Bits bits) {
  constexpr auto kSign = static_cast<Bits>(Bits{1} << (8 * sizeof(Bits) - 1));
  return static_cast<Bits>(is_floating(scalar) ? bits ^ kSign : 0 - bits);
}

// Calls `visit` with a zero of the unsigned integer type as wide as `scalar`.
template <class Visit>
decltype(auto) with_bits_type(Scalar scalar, Visit&& visit) {
  switch (width_of(scalar)) {
    case 1: return visit(uint8_t{});
    case 2: return visit(uint16_t{});
    case 4: return visit(uint32_t{});
    default: return visit(uint64_t{});
  }
}

}  // namespace simple_trace::stats
