#pragma once

#include <span>
#include <vector>

#include "stats/row_sums.h"

namespace simple_trace::diff {

double squared_distance(const stats::RowSums& a, const stats::RowSums& b);

// A k-d tree, which finds the row whose fingerprint is nearest to a given one.
class RowTree {
 public:
  struct Nearest {
    uint32_t row;
    double squared_distance;
  };

  explicit RowTree(std::span<const stats::RowSums> rows);

  // Improves on `best`. It may stop early once it has a row within `near_enough`, which is squared.
  void search(const stats::RowSums& sought, double near_enough, Nearest& best) const;
  // Whether two rows or more are within that squared distance.
  [[nodiscard]] bool has_several_near(const stats::RowSums& sought, double reach) const {
    return count_near(points_, 0, sought, reach) > 1;
  }

 private:
  struct Point {
    stats::RowSums sums;
    uint32_t row;
    bool has_copies = false;
  };
  struct Search;

  static void build(std::span<Point> points, size_t axis);
  // It stops counting at two.
  static int count_near(std::span<const Point> points, size_t axis, const stats::RowSums& sought,
                        double reach);

  std::vector<Point> points_;  // each range has its median along the axis in the middle
};

}  // namespace simple_trace::diff
