#include "diff/view_order.h"

#include <algorithm>

#include "diff/graph.h"

namespace simple_trace::diff {
namespace {

using WalkAxis = stats::Walk::Axis;

// A damaged recording may hold any numbers, and the arithmetic below must not overflow.
bool is_ordinary(const TensorInfo& tensor) {
  constexpr double kLargest = 0x1p48;
  double extent = 0;
  for (size_t d = 0; d < tensor.strides.size(); ++d)
    extent += static_cast<double>(tensor.shape[d]) * static_cast<double>(tensor.strides[d]);
  return std::ranges::all_of(tensor.shape, [](int64_t size) { return size > 0; }) &&
         std::ranges::all_of(tensor.strides, [](int64_t stride) { return stride >= 0; }) &&
         tensor.offset >= 0 &&
         std::max({tensor.elements(), extent, static_cast<double>(tensor.offset)}) < kLargest;
}

// Innermost first.
template <class Visit>
void for_each_axis(const TensorInfo& tensor, const Visit& visit) {
  int64_t index_step = 1;
  for (size_t d = tensor.shape.size(); d-- > 0; index_step *= tensor.shape[d])
    visit(WalkAxis{tensor.shape[d], tensor.strides.empty() ? index_step : tensor.strides[d],
                   index_step});
}

// Hashes a walk through indexes so that it does not matter how its axes were split.
class OrderHash {
 public:
  explicit OrderHash(uint64_t first) : hash_(first) {}

  void add(uint64_t size, uint64_t step) {
    if (size == 1) return;
    if (size_ > 1 && step != step_ * size_) hash_ = value(), size_ = 1;
    if (size_ == 1) step_ = step;
    size_ *= size;
  }
  [[nodiscard]] uint64_t value() const { return combine(combine(hash_, size_), step_); }

 private:
  uint64_t hash_;
  uint64_t size_ = 1;
  uint64_t step_ = 0;
};

}  // namespace

BaseLayout::BaseLayout(const TensorInfo& base)
    : offset_(base.offset), is_known_(is_ordinary(base)) {
  if (!is_known_ || base.strides.empty()) return;
  stats::Walk walk;
  for_each_axis(base, [&](const WalkAxis& axis) { walk.add(axis); });
  walk.simplify();
  is_known_ = walk.dense();
  axes_.assign(walk.axes().begin(), walk.axes().end());
}

uint64_t BaseLayout::order_within(const TensorInfo& view) const {
  if (!is_known_ || !is_ordinary(view) || view.offset < offset_) return 0;
  const int64_t offset = view.offset - offset_;
  int64_t first = axes_.empty() ? offset : 0;
  for (const WalkAxis& axis : axes_) first += offset / axis.stride % axis.size * axis.index_step;
  OrderHash order(first);
  bool is_regular = true;
  for_each_axis(view, [&](WalkAxis rest) {
    if (axes_.empty() || rest.stride == 0) return order.add(rest.size, rest.stride);
    // An axis of the view may run through several of the base.
    for (const WalkAxis& axis : axes_) {
      const int64_t span = axis.stride * axis.size;
      if (rest.size == 1 || rest.stride >= span) continue;
      const int64_t size = std::min(rest.size, (span - 1) / rest.stride + 1);
      is_regular &= rest.stride % axis.stride == 0 && rest.size % size == 0;
      order.add(size, static_cast<uint64_t>(rest.stride / axis.stride) * axis.index_step);
      rest = {rest.size / size, rest.stride * size, 0};
    }
    is_regular &= rest.size == 1;
  });
  return is_regular ? order.value() : 0;
}

}  // namespace simple_trace::diff
