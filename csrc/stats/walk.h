#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace simple_trace::stats {

// Visits the numbers of a strided tensor in the order in which they lie in memory.
class Walk {
 public:
  // Axes of size one are dropped, so a tensor with more axes than this would overflow the count.
  static constexpr size_t kMaxAxes = 64;

  struct Axis {
    int64_t size;
    int64_t stride;
    int64_t index_step;  // what one step adds to the logical index

    bool operator==(const Axis&) const = default;
  };

  // Numbers along the innermost axis.
  struct Run {
    int64_t count;
    int64_t offset;
    int64_t stride;
    int64_t index;
    int64_t index_step;
  };

  // The sizes' product must fit an int64_t, as a tensor's does.
  void add(const Axis& axis);
  // For a walk in the order of its axes, whatever their strides. Do not mix it with add().
  void add_outermost(const Axis& axis);
  // Merges neighbouring axes that can be walked as one. Call it once, after the last add().
  void simplify();

  [[nodiscard]] int64_t count() const { return count_; }
  // Innermost first.
  [[nodiscard]] std::span<const Axis> axes() const { return {axes_.data(), rank_}; }
  // Whether position p of the walk is at offset p in memory.
  [[nodiscard]] bool dense() const { return dense_; }

  // Calls `visit` with the runs that make up positions [begin, begin + count).
  template <class Visit>
  void for_each_run(int64_t begin, int64_t count, const Visit& visit) const {
    std::array<int64_t, kMaxAxes> at;
    int64_t offset = 0;
    int64_t index = 0;
    for (size_t a = 0; a < rank_; ++a) {
      at[a] = begin % axes_[a].size;
      begin /= axes_[a].size;
      offset += at[a] * axes_[a].stride;
      index += at[a] * axes_[a].index_step;
    }
    while (true) {
      const int64_t length = std::min(count, axes_[0].size - at[0]);
      visit(Run{length, offset, axes_[0].stride, index, axes_[0].index_step});
      count -= length;
      if (count == 0) return;
      size_t a = 0;
      do {
        offset -= at[a] * axes_[a].stride;
        index -= at[a] * axes_[a].index_step;
        at[a++] = 0;
      } while (at[a] + 1 == axes_[a].size);
      ++at[a];
      offset += axes_[a].stride;
      index += axes_[a].index_step;
    }
  }

 private:
  std::array<Axis, kMaxAxes> axes_;
  size_t rank_ = 0;
  int64_t count_ = 1;
  bool dense_ = true;
};

}  // namespace simple_trace::stats
