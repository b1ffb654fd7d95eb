#include "diff/rows/row_tree.h"

#include <algorithm>
#include <cmath>

namespace simple_trace::diff {

double squared_distance(const stats::RowSums& a, const stats::RowSums& b) {
  double total = 0;
  for (size_t i = 0; i < stats::kRowSums; ++i) total += std::pow(double{a[i]} - b[i], 2);
  return total;
}

struct RowTree::Search {
  const stats::RowSums& sought;
  double near_enough;
  Nearest& best;
  // Once no row can be near enough, the nearest only serves as an estimate. This bounds its cost.
  int visits_left = 200;

  void visit(std::span<const Point> points, size_t axis) {
    if (points.empty() || best.squared_distance <= near_enough) return;
    const size_t middle = points.size() / 2;
    --visits_left;
    if (const double apart = squared_distance(sought, points[middle].sums);
        apart < best.squared_distance)
      best = {points[middle].row, apart};
    const double beyond = double{sought[axis]} - points[middle].sums[axis];
    const std::array halves{points.first(middle), points.subspan(middle + 1)};
    const size_t next_axis = (axis + 1) % stats::kRowSums;
    visit(halves[beyond < 0 ? 0 : 1], next_axis);
    if (beyond * beyond <= near_enough ||
        (visits_left > 0 && beyond * beyond < best.squared_distance))
      visit(halves[beyond < 0 ? 1 : 0], next_axis);
  }
};

RowTree::RowTree(std::span<const stats::RowSums> rows) {
  points_.reserve(rows.size());
  for (const stats::RowSums& sums : rows)
    points_.push_back({sums, static_cast<uint32_t>(points_.size())});
  // A search would have to visit every copy of a row.
  std::ranges::stable_sort(points_, {}, &Point::sums);
  for (size_t i = 1; i < points_.size(); ++i)
    points_[i - 1].has_copies = points_[i - 1].sums == points_[i].sums;
  points_.erase(std::ranges::unique(points_, {}, &Point::sums).begin(), points_.end());
  build(points_, 0);
}

void RowTree::build(std::span<Point> points, size_t axis) {
  if (points.size() < 2) return;
  const size_t middle = points.size() / 2;
  std::ranges::nth_element(points, points.begin() + static_cast<ptrdiff_t>(middle), {},
                           [axis](const Point& point) { return point.sums[axis]; });
  build(points.first(middle), (axis + 1) % stats::kRowSums);
  build(points.subspan(middle + 1), (axis + 1) % stats::kRowSums);
}

int RowTree::count_near(std::span<const Point> points, size_t axis, const stats::RowSums& sought,
                        double reach) {
  if (points.empty()) return 0;
  const size_t middle = points.size() / 2;
  const Point& point = points[middle];
  int count = squared_distance(sought, point.sums) > reach ? 0 : point.has_copies ? 2 : 1;
  const double beyond = double{sought[axis]} - point.sums[axis];
  const size_t next_axis = (axis + 1) % stats::kRowSums;
  if (count < 2 && beyond <= std::sqrt(reach))
    count += count_near(points.first(middle), next_axis, sought, reach);
  if (count < 2 && beyond >= -std::sqrt(reach))
    count += count_near(points.subspan(middle + 1), next_axis, sought, reach);
  return count;
}

void RowTree::search(const stats::RowSums& sought, double near_enough, Nearest& best) const {
  Search{sought, near_enough, best}.visit(points_, 0);
}

}  // namespace simple_trace::diff
