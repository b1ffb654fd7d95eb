#include "stats/walk.h"

namespace simple_trace::stats {

void Walk::add(const Axis& axis) {
  if (axis.size == 1) return;
  // Sort by stride, but put broadcast axes (stride 0) outermost, so that the inner runs stay long.
  const auto place = [](const Axis& a) { return static_cast<uint64_t>(a.stride) - 1; };
  size_t at = rank_++;
  for (; at > 0 && place(axes_[at - 1]) > place(axis); --at) axes_[at] = axes_[at - 1];
  axes_[at] = axis;
  count_ *= axis.size;
}

void Walk::add_outermost(const Axis& axis) {
  if (axis.size == 1) return;
  axes_[rank_++] = axis;
  count_ *= axis.size;
}

void Walk::simplify() {
  if (rank_ == 0) axes_[rank_++] = {.size = 1, .stride = 1, .index_step = 1};
  size_t last = 0;
  dense_ = axes_[0].stride == 1;
  for (size_t a = 1; a < rank_; ++a) {
    Axis& inner = axes_[last];
    const bool adjacent = axes_[a].stride == inner.stride * inner.size;
    dense_ = dense_ && adjacent;
    if (adjacent && axes_[a].index_step == inner.index_step * inner.size) {
      inner.size *= axes_[a].size;
    } else {
      axes_[++last] = axes_[a];
    }
  }
  rank_ = last + 1;
}

}  // namespace simple_trace::stats
