#include "stats/kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include "base/leaked_singleton.h"
#include "stats/float8.h"
#include "stats/hash.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "stats/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace simple_trace::stats::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Tensors made from foreign buffers need not be aligned to their element size.
template <class T>
HWY_INLINE T load_number(const void* data, size_t i) {
  T number;
  std::memcpy(&number, static_cast<const char*>(data) + i * sizeof(T), sizeof(T));
  return number;
}

// Calls `visit` on each vector of the block, and on the last few numbers followed by `padding`.
template <class T, class Visit>
HWY_INLINE void for_each_vector(const T* data, size_t count, T padding, const Visit& visit) {
  const hn::ScalableTag<T> d;
  const size_t lanes = hn::Lanes(d);
  size_t i = 0;
  for (; i + lanes <= count; i += lanes) visit(hn::LoadU(d, data + i));
  if (i == count) return;
  HWY_ALIGN T rest[hn::MaxLanes(hn::ScalableTag<T>())];
  hn::Store(hn::Set(d, padding), d, rest);
  std::memcpy(rest, data + i, (count - i) * sizeof(T));
  visit(hn::Load(d, rest));
}

// The slow path, for blocks that hold NaN or Inf, or whose squares overflow or underflow. It counts
// in one pass, and then sums the scaled finite values in a second.
template <class T>
HWY_NOINLINE void summarise_carefully(const T* data, size_t count, Totals& totals) {
  constexpr T kInf = std::numeric_limits<T>::infinity();
  const hn::ScalableTag<T> d;
  const auto above = hn::Set(d, kInf);
  const auto below = hn::Set(d, -kInf);
  auto low = above;
  auto high = below;
  Totals block;
  for_each_vector(data, count, std::numeric_limits<T>::quiet_NaN(), [&](auto v) HWY_ATTR {
    const auto finite = hn::Lt(hn::Abs(v), above);
    low = hn::Min(low, hn::IfThenElse(finite, v, above));
    high = hn::Max(high, hn::IfThenElse(finite, v, below));
    block.finite += static_cast<int64_t>(hn::CountTrue(d, finite));
    block.posinf += static_cast<int64_t>(hn::CountTrue(d, hn::Eq(v, above)));
    block.neginf += static_cast<int64_t>(hn::CountTrue(d, hn::Eq(v, below)));
  });
  block.nan = static_cast<int64_t>(count) - block.finite - block.posinf - block.neginf;
  block.min = hn::GetLane(hn::MinOfLanes(d, low));
  block.max = hn::GetLane(hn::MaxOfLanes(d, high));

  if (const double largest = std::max(-block.min, block.max); largest > 0) {
    constexpr int kLimit = std::numeric_limits<T>::max_exponent - 4;
    const int exponent = std::clamp(std::ilogb(largest), -kLimit, kLimit);
    const auto scale = hn::Set(d, std::ldexp(T{1}, -exponent));
    // Numbers too small to affect the sums are dropped, as scaling would make them slow subnormals.
    const auto negligible = hn::Set(d, static_cast<T>(std::ldexp(largest, -56)));
    auto sum = hn::Zero(d);
    auto squares = hn::Zero(d);
    for_each_vector(data, count, T{0}, [&](auto v) HWY_ATTR {
      const auto counts = hn::And(hn::Lt(hn::Abs(v), above), hn::Gt(hn::Abs(v), negligible));
      const auto scaled = hn::Mul(hn::IfThenElseZero(counts, v), scale);
      sum = hn::Add(sum, scaled);
      squares = hn::MulAdd(scaled, scaled, squares);
    });
    const long double unit = std::ldexp(1.0, exponent);
    block.sum = hn::GetLane(hn::SumOfLanes(d, sum)) * unit;
    block.squares = hn::GetLane(hn::SumOfLanes(d, squares)) * unit * unit;
  }
  totals.add(block);
}

template <class T>
void summarise_floats(const T* data, size_t count, Totals& totals) {
  const hn::ScalableTag<T> d;
  const size_t lanes = hn::Lanes(d);
  const T first = load_number<T>(data, 0);
  // Two of each accumulator, so that no addition waits for the one before.
  auto sum0 = hn::Zero(d), sum1 = sum0, squares0 = sum0, squares1 = sum0;
  auto low0 = hn::Set(d, first), low1 = low0, high0 = low0, high1 = low0;
  size_t i = 0;
  for (; i + 2 * lanes <= count; i += 2 * lanes) {
    __builtin_prefetch(reinterpret_cast<const char*>(data + i) + 2048);
    __builtin_prefetch(reinterpret_cast<const char*>(data + i + lanes) + 2048);
    const auto v0 = hn::LoadU(d, data + i);
    const auto v1 = hn::LoadU(d, data + i + lanes);
    sum0 = hn::Add(sum0, v0);
    sum1 = hn::Add(sum1, v1);
    squares0 = hn::MulAdd(v0, v0, squares0);
    squares1 = hn::MulAdd(v1, v1, squares1);
    low0 = hn::Min(low0, v0);
    low1 = hn::Min(low1, v1);
    high0 = hn::Max(high0, v0);
    high1 = hn::Max(high1, v1);
  }
  T sum = hn::GetLane(hn::SumOfLanes(d, hn::Add(sum0, sum1)));
  T squares = hn::GetLane(hn::SumOfLanes(d, hn::Add(squares0, squares1)));
  T low = hn::GetLane(hn::MinOfLanes(d, hn::Min(low0, low1)));
  T high = hn::GetLane(hn::MaxOfLanes(d, hn::Max(high0, high1)));
  for (; i < count; ++i) {
    const T number = load_number<T>(data, i);
    sum += number;
    squares += number * number;
    low = std::min(low, number);
    high = std::max(high, number);
  }

  constexpr T kSmallestAccurate = std::numeric_limits<T>::min() * 0x1p32F;
  const bool underflowed = squares < kSmallestAccurate && (low != 0 || high != 0);
  if (!std::isfinite(squares) || underflowed) return summarise_carefully(data, count, totals);
  totals.sum += sum;
  totals.squares += squares;
  totals.min = std::min<double>(totals.min, low);
  totals.max = std::max<double>(totals.max, high);
  totals.finite += static_cast<int64_t>(count);
}

template <class Stored, class Wide, class Use, class Widen>
HWY_INLINE void use_widened(const void* data, size_t count, const Use& use, const Widen& widen) {
  HWY_ALIGN Wide wide[kBlockSize];
  for (size_t i = 0; i < count; ++i) wide[i] = widen(load_number<Stored>(data, i));
  use(static_cast<const Wide*>(wide));
}

template <class Stored, class Wide, class Use>
HWY_INLINE void use_integers(const void* data, size_t count, const Use& use) {
  use_widened<Stored, Wide>(data, count, use,
                            [](Stored n) HWY_ATTR { return static_cast<Wide>(n); });
}

// Branch-free, so that it vectorises. Highway's portable conversion does not keep NaN and Inf.
HWY_INLINE float widen_half(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7fffU;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224U << 23 : 112U << 23);
  const float small = static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F;
  const uint32_t is_small = magnitude < 0x400 ? ~0U : 0U;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(small) & is_small) | (normal & ~is_small) |
                              ((bits & 0x8000U) << 16));
}

// Calls `use` with the numbers as floats or as doubles.
template <class Use>
HWY_INLINE void with_floats(Scalar scalar, const void* data, size_t count, const Use& use) {
  switch (scalar) {
    case Scalar::Float32: return use(static_cast<const float*>(data));
    case Scalar::Float64: return use(static_cast<const double*>(data));
    case Scalar::UInt8: return use_integers<uint8_t, float>(data, count, use);
    case Scalar::Int8: return use_integers<int8_t, float>(data, count, use);
    case Scalar::UInt16: return use_integers<uint16_t, double>(data, count, use);
    case Scalar::Int16: return use_integers<int16_t, double>(data, count, use);
    case Scalar::UInt32: return use_integers<uint32_t, double>(data, count, use);
    case Scalar::Int32: return use_integers<int32_t, double>(data, count, use);
    case Scalar::UInt64: return use_integers<uint64_t, double>(data, count, use);
    case Scalar::Int64: return use_integers<int64_t, double>(data, count, use);
    case Scalar::Bool:
      return use_widened<uint8_t, float>(data, count, use,
                                         [](uint8_t b) HWY_ATTR { return b != 0 ? 1.0F : 0.0F; });
    case Scalar::Float16:
      return use_widened<uint16_t, float>(data, count, use,
                                          [](uint32_t b) HWY_ATTR { return widen_half(b); });
    case Scalar::BFloat16:
      return use_widened<uint16_t, float>(
          data, count, use, [](uint32_t b) HWY_ATTR { return std::bit_cast<float>(b << 16); });
    default:
      const float* table = float8_values(scalar).data();
      return use_widened<uint8_t, float>(data, count, use,
                                         [table](uint8_t b) HWY_ATTR { return table[b]; });
  }
}

void summarise(Scalar scalar, const void* data, size_t count, Totals& totals) {
  with_floats(scalar, data, count,
              [&](const auto* numbers) HWY_ATTR { summarise_floats(numbers, count, totals); });
}

template <class T>
HWY_INLINE float signed_by(uint64_t key, uint64_t index, T number) {
  const float kept = std::abs(number) < kLargestSketched ? static_cast<float>(number) : 0;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(kept) ^
                              static_cast<uint32_t>(key >> (index % kSketchSize) << 31));
}

template <class T>
HWY_INLINE void sketch_one(T number, uint64_t index, SketchRows& rows) {
  const uint64_t key = group_key(index / kSketchSize);
  rows.by_rotation[rotation_of(key)][index % kSketchSize] += signed_by(key, index, number);
}

// The numbers from `place` on in the group with this key, each with its sign.
template <class Tag>
HWY_INLINE auto load_signed(Tag d, const float* group, size_t place, uint64_t key) {
  alignas(64) static constexpr uint32_t kBits[kSketchSize] = {
      1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  const hn::RebindToUnsigned<Tag> bits;
  const auto v = hn::LoadU(d, group + place);
  const auto kept = hn::IfThenElseZero(hn::Lt(hn::Abs(v), hn::Set(d, kLargestSketched)), v);
  const auto negate =
      hn::TestBit(hn::Set(bits, static_cast<uint32_t>(key)), hn::Load(bits, kBits + place));
  return hn::IfThenElse(hn::RebindMask(d, negate), hn::Neg(kept), kept);
}

HWY_INLINE void sketch_groups(const float* numbers, uint64_t first, size_t count,
                              SketchRows& rows) {
  const hn::CappedTag<float, kSketchSize> d;
  // In a loop of their own, the keys are computed in vectors.
  uint32_t keys[kBlockSize / kSketchSize];
  for (size_t group = 0; group < count; ++group) keys[group] = group_key(first + group);
  if (hn::Lanes(d) == kSketchSize) {
    // Rotating a group in a register is faster than adding to rows that come in a random order.
    static constexpr int32_t kPlaces[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
                                          0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    auto sums = hn::Zero(d);
    for (size_t group = 0; group < count; ++group, numbers += kSketchSize) {
      const auto sources = hn::SetTableIndices(d, kPlaces + kSketchSize - rotation_of(keys[group]));
      sums = hn::Add(sums, hn::TableLookupLanes(load_signed(d, numbers, 0, keys[group]), sources));
    }
    float* unrotated = rows.by_rotation[0].data();
    return hn::Store(hn::Add(hn::Load(d, unrotated), sums), d, unrotated);
  }
  for (size_t group = 0; group < count; ++group, numbers += kSketchSize) {
    float* row = rows.by_rotation[rotation_of(keys[group])].data();
    for (size_t i = 0; i < kSketchSize; i += hn::Lanes(d))
      hn::Store(hn::Add(hn::Load(d, row + i), load_signed(d, numbers, i, keys[group])), d, row + i);
  }
}

template <class T>
void sketch_floats(const T* data, size_t count, uint64_t index, uint64_t step, SketchRows& rows) {
  for (size_t i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      if (step == 1 && (index + i) % kSketchSize == 0) {
        const size_t groups = (count - i) / kSketchSize;
        sketch_groups(data + i, (index + i) / kSketchSize, groups, rows);
        i += groups * kSketchSize;
        if (i == count) return;
      }
    }
    sketch_one(load_number<T>(data, i), index + i * step, rows);
  }
}

void sketch(Scalar scalar, const void* data, size_t count, uint64_t index, uint64_t step,
            SketchRows& rows) {
  with_floats(scalar, data, count, [&](const auto* numbers) HWY_ATTR {
    sketch_floats(numbers, count, index, step, rows);
  });
}

template <class T>
HWY_INLINE void add_floats_to_rows(const T* data, size_t length, uint64_t column,
                                   std::span<RowSums> rows) {
  const hn::CappedTag<float, kSketchSize> d;
  const size_t lanes = hn::Lanes(d);
  // Each lane must stay with one sum.
  const bool in_vectors =
      std::is_same_v<T, float> && lanes % kRowSums == 0 && kSketchSize % lanes == 0;
  uint32_t keys[kBlockSize / kSketchSize + 1];
  for (size_t group = 0; group * kSketchSize < length; ++group)
    keys[group] = group_key(column / kSketchSize + group);
  const size_t whole = in_vectors ? length / lanes * lanes : 0;
  const T* end = data + length * rows.size();
  for (RowSums& row : rows) {
    RowSums sums = row;
    size_t done = 0;
    if (in_vectors) {
      const auto load = [&](size_t i) HWY_ATTR {
        return load_signed(d, reinterpret_cast<const float*>(data) + i / kSketchSize * kSketchSize,
                           i % kSketchSize, keys[i / kSketchSize]);
      };
      auto total = hn::Zero(d);
      for (; done < whole; done += lanes) total = hn::Add(total, load(done));
      // The last vector of a row may run on into the next row, but not out of the block.
      if (done < length && std::cmp_less_equal(done + lanes, end - data)) {
        total = hn::Add(total, hn::IfThenElseZero(hn::FirstN(d, length - done), load(done)));
        done = length;
      }
      alignas(64) float by_lane[kSketchSize];
      hn::Store(total, d, by_lane);
      for (size_t lane = 0; lane < lanes; lane += kRowSums) {
        for (size_t i = 0; i < kRowSums; ++i) sums[i] += by_lane[lane + i];
      }
    }
    for (size_t i = done; i < length; ++i)
      sums[i % kRowSums] += signed_by(keys[i / kSketchSize], i, load_number<T>(data, i));
    row = sums;
    data += length;
  }
}

void add_to_rows(Scalar scalar, const void* data, size_t length, uint64_t column,
                 std::span<RowSums> rows) {
  with_floats(scalar, data, length * rows.size(), [&](const auto* numbers) HWY_ATTR {
    add_floats_to_rows(numbers, length, column, rows);
  });
}

// For each place in a row of sixteen numbers, the sum of each number times its group's factor.
using PlaceSums = std::array<uint64_t, kHashGroup>;

#if HWY_TARGET != HWY_SCALAR
template <class Tag, class Vector>
HWY_INLINE Vector group_factors(Tag d, Vector groups) {
  auto x = hn::Or(groups, hn::Set(d, kGroupBit));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<kGroupShifts[0]>(x)), hn::Set(d, kGroupFactors[0]));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<kGroupShifts[1]>(x)), hn::Set(d, kGroupFactors[1]));
  return hn::Xor(x, hn::ShiftRight<kGroupShifts[2]>(x));
}

// A place of the next row is `step` groups further on.
HWY_INLINE void add_rows_of_words(const uint32_t* words, size_t rows, uint64_t index, uint64_t step,
                                  PlaceSums& sums) {
  const hn::CappedTag<uint32_t, kHashGroup> d;
  const hn::RepartitionToWide<decltype(d)> wide;
  const auto odd_of = [&](auto v) HWY_ATTR {
    return hn::BitCast(d, hn::ShiftRight<32>(hn::BitCast(wide, v)));
  };
  const bool rows_are_groups = step == 1 && index % kHashGroup == 0;
  alignas(64) uint32_t keys[kBlockSize / kHashGroup];
  if (rows_are_groups) {
    auto groups = hn::Add(hn::Iota(d, 0), hn::Set(d, static_cast<uint32_t>(index / kHashGroup)));
    for (size_t row = 0; row < rows; row += hn::Lanes(d)) {
      hn::Store(group_factors(d, groups), d, keys + row);
      groups = hn::Add(groups, hn::Set(d, static_cast<uint32_t>(hn::Lanes(d))));
    }
  } else {
    for (size_t place = 0; place < kHashGroup; ++place)
      keys[place] = static_cast<uint32_t>((index + place * step) / kHashGroup);
  }
  for (size_t first = 0; first < kHashGroup; first += hn::Lanes(d)) {
    auto even = hn::Zero(wide);
    auto odd = even;
    const auto add_row = [&](size_t row, auto of_even, auto of_odd) HWY_ATTR {
      const uint32_t* next = words + row * kHashGroup + first;
      // The next block then arrives while this one is worked on.
      __builtin_prefetch(next + kBlockSize);
      const auto v = hn::LoadU(d, next);
      even = hn::Add(even, hn::MulEven(v, of_even));
      odd = hn::Add(odd, hn::MulEven(odd_of(v), of_odd));
    };
    if (rows_are_groups) {
      for (size_t row = 0; row < rows; ++row)
        add_row(row, hn::Set(d, keys[row]), hn::Set(d, keys[row]));
    } else {
      auto groups = hn::Load(d, keys + first);
      for (size_t row = 0; row < rows; ++row) {
        const auto factors = group_factors(d, groups);
        add_row(row, factors, odd_of(factors));
        groups = hn::Add(groups, hn::Set(d, static_cast<uint32_t>(step)));
      }
    }
    alignas(64) uint64_t halves[2][kHashGroup / 2];
    hn::Store(even, wide, halves[0]);
    hn::Store(odd, wide, halves[1]);
    for (size_t lane = 0; lane < hn::Lanes(d); ++lane)
      sums[first + lane] = halves[lane % 2][lane / 2];
  }
}
#endif

template <class Bits>
HWY_INLINE void add_rows(const void* data, size_t rows, uint64_t index, uint64_t step,
                         PlaceSums& sums) {
#if HWY_TARGET != HWY_SCALAR
  const auto add_words = [&](const uint32_t* words)
                             HWY_ATTR { add_rows_of_words(words, rows, index, step, sums); };
  if constexpr (sizeof(Bits) == 4) return add_words(static_cast<const uint32_t*>(data));
  if constexpr (sizeof(Bits) < 4)
    return use_integers<Bits, uint32_t>(data, rows * kHashGroup, add_words);
#endif
  for (size_t row = 0; row < rows; ++row) {
    for (size_t place = 0; place < kHashGroup; ++place) {
      sums[place] += hashed_word(load_number<Bits>(data, row * kHashGroup + place)) *
                     group_factor((index + place * step) / kHashGroup + row * step);
    }
  }
}

template <class Bits>
uint64_t hash_bits(const void* data, size_t count, uint64_t index, uint64_t step) {
  static constexpr PlaceSums kPlaceFactors = [] {
    PlaceSums factors{};
    for (size_t place = 0; place < kHashGroup; ++place) factors[place] = place_factor(place);
    return factors;
  }();
  const auto placed = [&](uint64_t sum, size_t i)
                          HWY_ATTR { return sum * kPlaceFactors[(index + i * step) % kHashGroup]; };
  uint64_t total = count * kTermOfZero;
  if (count >= kHashGroup) {
    PlaceSums sums{};
    add_rows<Bits>(data, count / kHashGroup, index, step, sums);
    for (size_t place = 0; place < kHashGroup; ++place) total += placed(sums[place], place);
  }
  for (size_t i = count - count % kHashGroup; i < count; ++i) {
    total += placed(
        hashed_word(load_number<Bits>(data, i)) * group_factor((index + i * step) / kHashGroup), i);
  }
  return total;
}

uint64_t hash(Scalar scalar, const void* data, size_t count, uint64_t index, uint64_t step) {
  return with_bits_type(
      scalar, [&](auto zero) { return hash_bits<decltype(zero)>(data, count, index, step); });
}

}  // namespace simple_trace::stats::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace simple_trace::stats {

// We choose the instruction set ourselves, because Highway's dynamic dispatch needs its shared
// library, which may not be installed where the wheel is used.
std::span<const Kernels> supported_kernels() {
  return leaked_singleton([] {
    std::vector<Kernels> sets;
    const auto offer = [&sets](bool runs_here, const Kernels& set) {
      if (runs_here && set.summarise != nullptr) sets.push_back(set);
    };
#if defined(__x86_64__)
    __builtin_cpu_init();
    offer(__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
              __builtin_cpu_supports("avx512bw"),
          {"AVX-512", HWY_CHOOSE_AVX3(summarise), HWY_CHOOSE_AVX3(hash), HWY_CHOOSE_AVX3(sketch),
           HWY_CHOOSE_AVX3(add_to_rows)});
    offer(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
              __builtin_cpu_supports("bmi2"),
          {"AVX2", HWY_CHOOSE_AVX2(summarise), HWY_CHOOSE_AVX2(hash), HWY_CHOOSE_AVX2(sketch),
           HWY_CHOOSE_AVX2(add_to_rows)});
    offer(__builtin_cpu_supports("sse4.2"),
          {"SSE4", HWY_CHOOSE_SSE4(summarise), HWY_CHOOSE_SSE4(hash), HWY_CHOOSE_SSE4(sketch),
           HWY_CHOOSE_SSE4(add_to_rows)});
#elif defined(__aarch64__)
    const uint64_t features = getauxval(AT_HWCAP);
    offer((features & HWCAP_SVE) != 0, {"SVE", HWY_CHOOSE_SVE(summarise), HWY_CHOOSE_SVE(hash),
                                        HWY_CHOOSE_SVE(sketch), HWY_CHOOSE_SVE(add_to_rows)});
    offer((features & HWCAP_ASIMD) != 0, {"NEON", HWY_CHOOSE_NEON(summarise), HWY_CHOOSE_NEON(hash),
                                          HWY_CHOOSE_NEON(sketch), HWY_CHOOSE_NEON(add_to_rows)});
#endif
    offer(true, {"baseline", &HWY_STATIC_DISPATCH(summarise), &HWY_STATIC_DISPATCH(hash),
                 &HWY_STATIC_DISPATCH(sketch), &HWY_STATIC_DISPATCH(add_to_rows)});
    return sets;
  });
}

}  // namespace simple_trace::stats
#endif
