#include "stats/box.h"

#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/fault_guard.h"
#include "stats/float8.h"
#include "stats/measure.h"

namespace simple_trace::stats {
namespace {

// The numbers along a tensor's innermost axis.
template <class Bits>
struct InnerAxis {
  const char* data;
  int64_t stride;
  Bits exponent;  // all these bits are set in a NaN or Inf
  const float* byte_values;

  [[nodiscard]] bool is_bad(int64_t offset) const {
    Bits bits;
    std::memcpy(&bits, data + offset * sizeof(Bits), sizeof(Bits));
    if constexpr (sizeof(Bits) == 1) return !std::isfinite(byte_values[bits]);
    return (bits & exponent) == exponent;
  }

  // It has no branch for each number, so that the compiler can use SIMD.
  [[nodiscard]] bool has_bad(int64_t begin, int64_t end) const {
    constexpr int64_t kChunk = 64;
    Bits any = 0;
    for (; stride == 1 && any == 0 && begin <= end - kChunk; begin += kChunk) {
      for (int64_t i = 0; i < kChunk; ++i) any |= static_cast<Bits>(is_bad(begin + i));
    }
    for (; any == 0 && begin < end; ++begin) any = is_bad(begin * stride);
    return any != 0;
  }

  // Looks only outside the extent. Returns whether it has widened it.
  bool widen(Extent& extent, int64_t length) const {
    const Extent before = extent;
    if (has_bad(0, std::min(extent.first, length))) {
      int64_t first = 0;
      while (first + 1 < length && !is_bad(first * stride)) ++first;
      extent.add({first, first});
    }
    if (extent.last >= 0 && has_bad(extent.last + 1, length)) {
      int64_t last = length - 1;
      while (last > 0 && !is_bad(last * stride)) --last;
      extent.add({last, last});
    }
    return extent != before;
  }
};

uint64_t exponent_of(Scalar scalar) {
  switch (scalar) {
    case Scalar::Float16: return 0x7c00;
    case Scalar::BFloat16: return 0x7f80;
    case Scalar::Float32: return 0x7f80'0000;
    default: return 0x7ff0'0000'0000'0000;
  }
}

// Attention masks put Inf in most lines, so it skips what is inside the box already.
template <class Bits>
void widen_by_lines(InnerAxis<Bits> line, std::span<const Walk::Axis> axes,
                    std::span<Extent> extents) {
  std::array<int64_t, Walk::kMaxAxes> at{};
  for (size_t carry = 0; carry < axes.size();) {
    bool is_inside = true;
    for (size_t a = 1; a < axes.size(); ++a)
      is_inside &= at[a] >= extents[a].first && at[a] <= extents[a].last;
    if (line.widen(extents[0], axes[0].size) ||
        (!is_inside && line.has_bad(extents[0].first, extents[0].last + 1))) {
      for (size_t a = 1; a < axes.size(); ++a) extents[a].add({at[a], at[a]});
    }
    for (carry = 1; carry < axes.size() && at[carry] + 1 == axes[carry].size; ++carry)
      line.data -= std::exchange(at[carry], 0) * axes[carry].stride * sizeof(Bits);
    if (carry == axes.size()) return;
    ++at[carry];
    line.data += axes[carry].stride * sizeof(Bits);
  }
}

}  // namespace

Walk axes_of_summary(const StridedView& view) {
  Walk walk;
  for_each_axis(view, /*with_repeats=*/false, [&](int64_t size, int64_t stride, int64_t dimension) {
    walk.add({size, stride, dimension});
  });
  return walk;
}

Box box_from(std::span<const int64_t> sizes, std::span<const Walk::Axis> axes,
             std::span<const Extent> extents) {
  Box box;
  for (const int64_t size : sizes) box.push_back({0, size - 1});
  for (size_t a = 0; a < axes.size(); ++a) {
    if (axes[a].index_step != kComplexParts) box[axes[a].index_step] = extents[a];
  }
  return box;
}

std::shared_ptr<Box> find_box(const StridedView& given) {
  StridedView view = given;
  view.conjugated = false;  // signs do not matter here, so one pass covers both parts
  const Walk walk = axes_of_summary(view);
  std::array<Extent, Walk::kMaxAxes> extents;
  const float* byte_values = is_float8(view.scalar) ? float8_values(view.scalar).data() : nullptr;
  const auto widen = [&] {
    if (walk.axes().empty()) return;
    with_bits_type(view.scalar, [&]<class Bits>(Bits /*zero*/) {
      widen_by_lines<Bits>({static_cast<const char*>(view.data), walk.axes()[0].stride,
                            static_cast<Bits>(exponent_of(view.scalar)), byte_values},
                           walk.axes(), extents);
    });
  };
  if (!try_reading(view.may_be_gone, widen)) throw MemoryGone();
  if (!walk.axes().empty() && extents[0].last < 0) return nullptr;
  return std::make_shared<Box>(box_from(view.sizes, walk.axes(), extents));
}

}  // namespace simple_trace::stats
