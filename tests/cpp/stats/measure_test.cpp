#include "stats/measure.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "catch.h"
#include "stats/float8.h"
#include "stats/hash.h"

namespace simple_trace::stats {
namespace {

constexpr Wanted kBoth{.summary = true, .hash = true};

double half_value(uint64_t bits) {
  const int exponent = static_cast<int>(bits >> 10) & 31;
  const auto mantissa = static_cast<double>(bits & 1023);
  const double sign = (bits & 0x8000) != 0 ? -1 : 1;
  if (exponent == 31) return mantissa == 0 ? sign * INFINITY : NAN;
  return sign *
         (exponent == 0 ? std::ldexp(mantissa, -24) : std::ldexp(1024 + mantissa, exponent - 25));
}

double value_of(Scalar scalar, uint64_t bits) {
  if (is_float8(scalar)) return float8_values(scalar)[bits];
  switch (scalar) {
    case Scalar::Bool: return bits != 0 ? 1 : 0;
    case Scalar::Int8: return static_cast<int8_t>(bits);
    case Scalar::Int16: return static_cast<int16_t>(bits);
    case Scalar::Int32: return static_cast<int32_t>(bits);
    case Scalar::Int64: return static_cast<double>(static_cast<int64_t>(bits));
    case Scalar::Float16: return half_value(bits);
    case Scalar::BFloat16: return std::bit_cast<float>(static_cast<uint32_t>(bits << 16));
    case Scalar::Float32: return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case Scalar::Float64: return std::bit_cast<double>(bits);
    default: return static_cast<double>(bits);
  }
}

// Each number's bits in logical order, one at a time.
std::vector<uint64_t> logical_bits(const StridedView& view) {
  const size_t width = width_of(view.scalar);
  const int parts = view.complex ? 2 : 1;
  const int64_t count =
      std::accumulate(view.sizes.begin(), view.sizes.end(), int64_t{1}, std::multiplies());
  std::vector<uint64_t> all;
  for (int64_t index = 0; index < count; ++index) {
    int64_t offset = 0;
    int64_t rest = index;
    for (size_t d = view.sizes.size(); d-- > 0; rest /= view.sizes[d]) {
      offset += rest % view.sizes[d] * view.strides[d];
    }
    for (int part = 0; part < parts; ++part) {
      uint64_t bits = 0;
      std::memcpy(&bits, static_cast<const char*>(view.data) + (offset * parts + part) * width,
                  width);
      if (view.negated != (view.conjugated && part == 1)) bits ^= uint64_t{1} << (8 * width - 1);
      all.push_back(bits);
    }
  }
  return all;
}

void check_sketch(const StridedView& view, const Kernels& kernels,
                  const std::vector<uint64_t>& all) {
  std::array<double, kSketchSize> expected{};
  double magnitude = 0;
  for (size_t i = 0; i < all.size(); ++i) {
    const double value = value_of(view.scalar, all[i]);
    if (!(std::abs(value) < kLargestSketched)) continue;
    const uint64_t key = group_key(i / kSketchSize);
    expected[(i + rotation_of(key)) % kSketchSize] +=
        (key >> i % kSketchSize & 1) != 0 ? -value : value;
    magnitude += std::abs(value);
  }
  const Sketch sketch = measure(view, {true, true, true}, nullptr, kernels).sketch;
  for (size_t i = 0; i < kSketchSize; ++i)
    REQUIRE(std::abs(sketch[i] - expected[i]) <= 1e-5 * magnitude + 1e-37);
}

void check_rows(const StridedView& view, const Kernels& kernels, const std::vector<uint64_t>& all) {
  if (count_rows(view) == 0) return;
  const auto rows = measure(view, {.hash = true, .rows = true}, nullptr, kernels).rows;
  const size_t length = view.sizes.back();
  REQUIRE(rows->size() * length == all.size());
  for (size_t row = 0; row < rows->size(); ++row) {
    std::array<double, kRowSums> expected{};
    double magnitude = 0;
    for (size_t column = 0; column < length; ++column) {
      const double value = value_of(view.scalar, all[row * length + column]);
      if (!(std::abs(value) < kLargestSketched)) continue;
      const bool negated = (group_key(column / kSketchSize) >> column % kSketchSize & 1) != 0;
      expected[column % kRowSums] += negated ? -value : value;
      magnitude += std::abs(value);
    }
    for (size_t i = 0; i < kRowSums; ++i) {
      if (std::abs((*rows)[row][i] - expected[i]) > 1e-5 * magnitude + 1e-37) FAIL("row " << row);
    }
  }
}

void check_box(const StridedView& view, const std::vector<uint64_t>& all) {
  Box expected(view.sizes.size());
  bool any = false;
  for (int64_t number = 0; number < std::ssize(all); ++number) {
    if (std::isfinite(value_of(view.scalar, all[number]))) continue;
    any = true;
    int64_t rest = number / (view.complex ? 2 : 1);
    for (size_t d = view.sizes.size(); d-- > 0; rest /= view.sizes[d])
      expected[d].add({rest % view.sizes[d], rest % view.sizes[d]});
  }
  const auto box = measure(view, {.summary = true, .box = true}).box;
  REQUIRE((box != nullptr) == any);
  if (any) REQUIRE(*box == expected);
}

void check_against_reference(const StridedView& view, const Kernels& kernels) {
  const std::vector<uint64_t> all = logical_bits(view);
  check_sketch(view, kernels, all);
  check_rows(view, kernels, all);
  check_box(view, all);
  Summary expected{.min = INFINITY, .max = -INFINITY};
  uint64_t hash = 0;
  std::vector<double> finite;
  for (size_t i = 0; i < all.size(); ++i) {
    hash += width_of(view.scalar) == 8 ? hash_term(all[i], i)
                                       : hash_term(static_cast<uint32_t>(all[i]), i);
    const double value = value_of(view.scalar, all[i]);
    if (std::isfinite(value)) {
      finite.push_back(value);
    } else {
      ++(std::isnan(value) ? expected.nan : value > 0 ? expected.posinf : expected.neginf);
    }
  }
  double mean_magnitude = 0;
  for (const double value : finite) {
    expected.norm = std::hypot(expected.norm, value);
    expected.min = std::min(expected.min, value);
    expected.max = std::max(expected.max, value);
    expected.mean += value / static_cast<double>(finite.size());
    mean_magnitude += std::abs(value) / static_cast<double>(finite.size());
  }

  const TensorStats stats = measure(view, kBoth, nullptr, kernels).stats(kBoth);
  const Summary summary = stats.summary.value();
  REQUIRE(stats.hash == hash);
  REQUIRE(std::tuple(summary.nan, summary.posinf, summary.neginf) ==
          std::tuple(expected.nan, expected.posinf, expected.neginf));
  if (finite.empty()) {
    REQUIRE((summary.norm == 0 && std::isnan(summary.min) && std::isnan(summary.mean)));
    return;
  }
  const double tolerance = view.scalar == Scalar::Float64 ? 1e-11 : 2e-5;
  REQUIRE_THAT(summary.norm, Catch::Matchers::WithinRel(expected.norm, tolerance));
  REQUIRE(summary.min == expected.min);
  REQUIRE(summary.max == expected.max);
  REQUIRE(std::abs(summary.mean - expected.mean) <= tolerance * mean_magnitude);
}

std::vector<char> random_numbers(Scalar scalar, int64_t count, std::mt19937_64& random) {
  const size_t width = width_of(scalar);
  std::vector<char> bytes(count * width + 1);
  // Random bits are full of NaN, Inf and extremes; the other kind takes the fast path.
  const bool wild = random() % 3 == 0;
  const double scale = std::array{1.0, 1.0, 1e-30, 1e25}[random() % 4];
  std::normal_distribution<double> normal(0.5, 2);
  for (int64_t i = 0; i < count; ++i) {
    uint64_t bits = scalar == Scalar::Bool ? random() % 2 : random();
    if (!wild && scalar == Scalar::Float64) {
      bits = std::bit_cast<uint64_t>(normal(random) * std::pow(scale, 8));
    } else if (!wild && scalar == Scalar::Float32) {
      bits = std::bit_cast<uint32_t>(static_cast<float>(normal(random) * scale));
    } else if (!wild && is_floating(scalar)) {
      bits &= ~(uint64_t{1} << (8 * width - 2));
    }
    std::memcpy(&bytes[i * width], &bits, width);
  }
  return bytes;
}

void on_three_threads_backwards(int64_t count, const std::function<void(int64_t)>& task) {
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (int t = 0; t < 3; ++t) {
    threads.emplace_back([&, t] {
      for (int64_t i = count - 1 - t; i >= 0; i -= 3) task(i);
    });
  }
}

template <class Number>
uint64_t hash_of(const std::vector<Number>& numbers, Scalar scalar) {
  const std::array sizes{static_cast<int64_t>(numbers.size())};
  const std::array strides{int64_t{1}};
  return measure({numbers.data(), scalar, sizes, strides}, {.hash = true}).hash;
}

}  // namespace

TEST_CASE("statistics match a plain reference for every type, layout and instruction set") {
  std::mt19937_64 random(1);
  for (int round = 0; round < 600; ++round) {
    const auto scalar = static_cast<Scalar>(round % (static_cast<int>(Scalar::Float64) + 1));
    const size_t rank = random() % 5;
    std::vector<int64_t> sizes(rank);
    for (int64_t& size : sizes)
      size = static_cast<int64_t>(random() % (rank == 1 ? 6000 : 40 / rank + 3));
    std::vector<size_t> order(rank);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    std::vector<int64_t> strides(rank);
    int64_t extent = 1;
    for (const size_t d : order) {
      strides[d] = extent * std::array{1, 1, 1, 1, 2, 0}[random() % 6];
      extent = std::max(extent, strides[d] * sizes[d]);
    }
    const bool has_sign = is_floating(scalar) && !is_float8(scalar);
    const bool complex = has_sign && random() % 3 == 0;
    const std::vector<char> bytes = random_numbers(scalar, 2 * extent, random);
    const StridedView view{bytes.data(),
                           scalar,
                           sizes,
                           strides,
                           complex,
                           complex && random() % 2 == 0,
                           has_sign && random() % 4 == 0};
    for (const Kernels& kernels : supported_kernels()) {
      CAPTURE(round, kernels.name, sizes, strides);
      check_against_reference(view, kernels);
    }
  }
}

TEST_CASE("a large tensor's statistics depend neither on threads nor on asking for the hash") {
  std::mt19937_64 random(2);
  std::normal_distribution<float> normal;
  std::vector<float> numbers(size_t{700} * 500);
  for (float& number : numbers) number = normal(random);
  numbers[123456] = NAN;
  const std::array<int64_t, 2> sizes{500, 700};
  const std::array<int64_t, 2> transposed{1, 500};
  const StridedView view{numbers.data(), Scalar::Float32, sizes, transposed};

  check_against_reference(view, supported_kernels().front());
  const Totals alone = measure(view, kBoth);
  const Totals shared = measure(view, kBoth, on_three_threads_backwards);
  CHECK(std::tie(alone.sum, alone.squares, alone.hash) ==
        std::tie(shared.sum, shared.squares, shared.hash));
  CHECK(measure(view, {.summary = true}).squares == alone.squares);
}

TEST_CASE("rows of any length are fingerprinted, whether or not they are contiguous") {
  const int64_t length = GENERATE(1, 15, 16, 100, 2048, 5000, 40'000);
  const bool transposed = GENERATE(false, true);
  std::vector<float> numbers(120'000);
  std::mt19937 random(0);
  std::ranges::generate(numbers, [&] { return std::normal_distribution<float>()(random); });
  const std::array sizes{std::min(std::ssize(numbers) / length, kMostRows), length};
  const std::array<int64_t, 2> strides{transposed ? 1 : length, transposed ? sizes[0] : 1};
  const StridedView view{numbers.data(), Scalar::Float32, sizes, strides};
  REQUIRE(count_rows(view) == sizes[0]);
  for (const Kernels& kernels : supported_kernels()) check_rows(view, kernels, logical_bits(view));
}

TEST_CASE("a broadcast value is summarised without visiting each copy") {
  const float value = 3;
  const std::array<int64_t, 2> sizes{1'000'000, 1'000'000};
  const std::array<int64_t, 2> strides{0, 0};
  const Summary summary = measure({&value, Scalar::Float32, sizes, strides}, {.summary = true})
                              .stats(kBoth)
                              .summary.value();
  CHECK(summary.norm == 3e6);
  CHECK(summary.mean == 3);
}

TEST_CASE("the hash has a fixed definition") {
  // These come from the formula in docs/format.md.
  std::vector<uint32_t> numbers(20);
  std::iota(numbers.begin(), numbers.end(), 0);
  CHECK(hash_of(numbers, Scalar::Float32) == 0xb160db111e93bca8U);
  CHECK(hash_of<uint64_t>({numbers.begin(), numbers.end()}, Scalar::Int64) == 0xdb4da8a7c4933322U);
}

TEST_CASE("the hash tells apart all permutations and all short masks") {
  std::set<uint64_t> seen;
  std::vector<int64_t> numbers{0, 1, 2, 3, 4, 5, 6, 7};
  do {
    seen.insert(hash_of(numbers, Scalar::Int64));
  } while (std::ranges::next_permutation(numbers).found);
  std::vector<uint8_t> mask(15);
  for (unsigned pattern = 0; pattern < 1U << 15; ++pattern) {
    for (size_t i = 0; i < mask.size(); ++i) mask[i] = (pattern >> i) & 1U;
    seen.insert(hash_of(mask, Scalar::Bool));
  }
  CHECK(seen.size() == 40320 + 32768);
}

template <class Bits>
size_t hashes_with_flipped_bits(Scalar scalar, std::initializer_list<int> bits) {
  constexpr size_t kCount = 70;
  std::vector<Bits> numbers(kCount, 1);
  std::set<uint64_t> seen{hash_of(numbers, scalar)};
  for (const int bit : bits) {
    for (size_t first = 0; first < kCount; ++first) {
      numbers[first] ^= Bits{1} << bit;
      seen.insert(hash_of(numbers, scalar));
      for (size_t second = first + 1; second < kCount; ++second) {
        numbers[second] ^= Bits{1} << bit;
        seen.insert(hash_of(numbers, scalar));
        numbers[second] ^= Bits{1} << bit;
      }
      numbers[first] ^= Bits{1} << bit;
    }
  }
  return (seen.size() - 1) / bits.size();
}

TEST_CASE("no two flipped bits cancel in the hash, not even signs") {
  CHECK(hashes_with_flipped_bits<uint16_t>(Scalar::BFloat16, {0, 7, 15}) == 70 * 71 / 2);
  CHECK(hashes_with_flipped_bits<uint32_t>(Scalar::Float32, {0, 23, 30, 31}) == 70 * 71 / 2);
  CHECK(hashes_with_flipped_bits<uint64_t>(Scalar::Float64, {0, 32, 62, 63}) == 70 * 71 / 2);
}

TEST_CASE("the hash tells apart one-hot tensors, swapped rows and counts of zeros") {
  constexpr size_t kSide = 64;
  std::set<uint64_t> seen;
  std::vector<float> matrix(kSide * kSide);
  for (float& number : matrix) {
    number = 1;
    seen.insert(hash_of(matrix, Scalar::Float32));
    number = 0;
  }
  for (size_t a = 0; a < kSide; ++a) {
    seen.insert(hash_of(std::vector<float>(a + 1), Scalar::Float32));
    for (size_t b = 0; b < a; ++b) {
      for (size_t row = 0; row < kSide; ++row)
        matrix[row * kSide + (row == a ? b : row == b ? a : row)] = 1;
      seen.insert(hash_of(matrix, Scalar::Float32));
      std::ranges::fill(matrix, 0.0F);
    }
  }
  CHECK(seen.size() == kSide * kSide + kSide * (kSide + 1) / 2);
}

TEST_CASE("a box spans a few NaN wherever they lie, however the tensor is laid out") {
  std::mt19937_64 random(7);
  for (int round = 0; round < 500; ++round) {
    std::vector<int64_t> sizes(1 + random() % 4);
    for (int64_t& size : sizes) size = 1 + static_cast<int64_t>(random() % 5);
    sizes[random() % sizes.size()] += static_cast<int64_t>(random() % 200);
    std::vector<size_t> order(sizes.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    std::vector<int64_t> strides(sizes.size());
    int64_t span = 1;
    for (const size_t d : order) {
      strides[d] = random() % 8 == 0 ? 0 : span * (random() % 4 == 0 ? 2 : 1);
      span = std::max(span, strides[d] * sizes[d]);
    }
    std::vector<float> numbers(2 * span, 1);
    for (uint64_t left = random() % 4; left > 0; --left)
      numbers[random() % numbers.size()] = left == 2 ? INFINITY : NAN;
    const StridedView view{numbers.data(), Scalar::Float32, sizes,
                           strides,        round % 2 == 0,  round % 4 == 0};
    check_box(view, logical_bits(view));
  }
}

}  // namespace simple_trace::stats
