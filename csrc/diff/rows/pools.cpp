#include "diff/rows/pools.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "diff/rows/row_tree.h"

namespace simple_trace::diff {
namespace {

constexpr size_t kMaxBytes = size_t{256} << 20;

size_t bytes_of(const Pool& pool) {
  size_t bytes = 0;
  for (const Pool::Side& side : pool.sides)
    bytes += side.rows.size() * sizeof(stats::RowSums) + side.members.size() * sizeof(Pool::Member);
  return bytes;
}

// Looks rows up among those of one run.
class RowFinder {
 public:
  explicit RowFinder(const Pool::Side& side) : side_(side) {}

  // `limit` is a squared distance.
  RowTree::Nearest find(const stats::RowSums& row, double limit) {
    expected_ %= side_.rows.size();
    RowTree::Nearest best{expected_, squared_distance(row, side_.rows[expected_])};
    if (best.squared_distance > limit) tree().search(row, limit, best);
    expected_ = best.row + 1;
    return best;
  }
  [[nodiscard]] const Pool::Member& member_of(uint32_t row) const {
    return *std::prev(std::ranges::upper_bound(side_.members, row, {}, &Pool::Member::first_row));
  }
  // Whether no other row could have been taken for this one.
  bool is_unique(uint32_t row, double limit) {
    return !tree().has_several_near(side_.rows[row], 4 * limit);
  }

 private:
  const RowTree& tree() { return tree_ ? *tree_ : tree_.emplace(side_.rows); }

  const Pool::Side& side_;
  std::optional<RowTree> tree_;
  uint32_t expected_ = 0;  // rows mostly come in the same order, which saves the search
};

// `places` are those of one result's rows in the other run. Regrouping may interleave the other
// run's results, as the steps of a decoding are. But it keeps the order in which they begin, and
// the order within each.
bool are_reordered(const std::vector<uint32_t>& places, RowFinder& other, double limit) {
  constexpr int kMostDoubts = 16;
  if (std::ranges::is_sorted(places)) return false;
  std::map<uint32_t, uint32_t> latest;  // by the first row of each result
  int doubts = 0;
  for (const uint32_t place : places) {
    const uint32_t result = other.member_of(place).first_row;
    const auto seen = latest.find(result);
    const uint32_t before = seen != latest.end() ? seen->second
                            : latest.empty()     ? 0
                                                 : latest.rbegin()->second;
    if (place < before && other.is_unique(place, limit) && other.is_unique(before, limit))
      return true;
    if (place < before && ++doubts == kMostDoubts) break;
    latest[result] = place;
  }
  return false;
}

// Finds each row of `own` in `other`.
void match_side(Pool::Side& own, const Pool::Side& other, double rtol) {
  RowFinder finder(other);
  std::vector<uint32_t> places;
  for (Pool::Member& member : own.members) {
    const auto rows = std::span(own.rows).subspan(member.first_row, member.rows);
    double squares = 0;
    double apart = 0;
    for (const stats::RowSums& row : rows) squares += squared_distance(row, {});
    // Four sums can all be small by chance, so a typical row of the tensor sets a floor.
    const double floor = rtol * rtol * squares / static_cast<double>(rows.size());
    RowTree::Nearest best{};
    places.clear();
    for (const stats::RowSums& row : rows) {
      const double limit = std::max(rtol * rtol * squared_distance(row, {}), floor);
      best = finder.find(row, limit);
      if (best.squared_distance <= limit) places.push_back(best.row);
      apart += best.squared_distance;
    }
    member.unmatched = rows.size() - places.size();
    member.is_reordered = are_reordered(places, finder, floor);
    member.distance =
        static_cast<float>(apart == 0 ? 0 : std::sqrt(apart / std::max(squares, apart / 4)));
    member.nearest_node = finder.member_of(best.row).node;
    own.unmatched += member.unmatched;
    if (member.unmatched > 0 && own.first_unmatched == nullptr) own.first_unmatched = &member;
  }
}

void mark_repeats(Pool::Side& own, double rtol) {
  std::vector<uint32_t> order(own.rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](uint32_t row) { return own.rows[row]; });
  for (size_t i = 1; i < order.size(); ++i) {
    const stats::RowSums& row = own.rows[order[i]];
    if (squared_distance(row, own.rows[order[i - 1]]) > rtol * rtol * squared_distance(row, {}))
      continue;
    const uint32_t later = std::max(order[i], order[i - 1]);
    std::prev(std::ranges::upper_bound(own.members, later, {}, &Pool::Member::first_row))
        ->is_doubtful = true;
    order[i] = std::min(order[i], order[i - 1]);
  }
}

// A row that is right for another position either repeats one, or pushes a last one out of range.
void mark_doubtful(Pool::Side& own, const Pool::Side& other, double rtol) {
  if (other.first_unmatched == nullptr) return;
  if (own.unmatched == 0) return mark_repeats(own, rtol);
  for (Pool::Member& member : own.members) {
    member.is_doubtful = uint64_t{member.first_row + member.rows} * other.row_count() >
                         uint64_t{other.first_unmatched->first_row} * own.row_count();
  }
}

}  // namespace

bool Pool::differs() const {
  const auto& [a, b] = sides;
  return (a.unmatched > 0 && (b.unmatched > 0 || a.row_count() <= b.row_count())) ||
         (b.unmatched > 0 && b.row_count() <= a.row_count());
}

void Pools::add(uint64_t key, size_t side, Pool::Member member,
                std::span<const stats::RowSums> rows) {
  Pool& pool = pools_[key];
  if (pool.dropped) return;
  Pool::Side& own = pool.sides[side];
  member.first_row = own.rows.size();
  member.rows = rows.size();
  own.members.push_back(member);
  // A sum may have overflowed, and the tree needs numbers that can be ordered.
  for (stats::RowSums row : rows) {
    std::ranges::replace_if(row, [](float sum) { return !std::isfinite(sum); }, 0.0F);
    own.rows.push_back(row);
  }
  bytes_ += rows.size_bytes() + sizeof(member);
  if (bytes_ <= kMaxBytes) return;
  const auto size = [](const auto& entry) { return bytes_of(entry.second); };
  drop(std::ranges::max_element(pools_, {}, size)->second);
}

bool Pools::is_half_full() const {
  return bytes_ > kMaxBytes / 2;
}

// A pool that lacked only some of its rows would give false alarms.
void Pools::drop(Pool& pool) {
  bytes_ -= bytes_of(pool);
  pool = {.sides = {}, .dropped = true};
}

void Pools::match(double rtol) {
  std::erase_if(pools_, [](const auto& entry) {
    const auto& [a, b] = entry.second.sides;
    return !entry.second.dropped && (a.rows.empty() || b.rows.empty());
  });
  std::array<size_t, 2> votes{};
  for (auto& [key, pool] : pools_) {
    for (const size_t side : {0, 1}) match_side(pool.sides[side], pool.sides[1 - side], rtol);
    for (const size_t side : {0, 1}) mark_doubtful(pool.sides[side], pool.sides[1 - side], rtol);
    for (Pool::Side& side : pool.sides) side.rows = std::vector<stats::RowSums>();
    // If the runs have as many rows, the one with more calls shows more exactly where they differ.
    const auto size = [](const Pool::Side& side) {
      return std::pair(side.row_count(), -std::ssize(side.members));
    };
    if (size(pool.sides[0]) != size(pool.sides[1]))
      ++votes[size(pool.sides[0]) < size(pool.sides[1]) ? 0 : 1];
  }
  smaller_side_ = votes[0] > votes[1] ? 0 : 1;
  find_first_to_differ();
}

void Pools::find_first_to_differ() {
  std::map<uint64_t, const Pool*> by_node;
  for (const auto& [key, pool] : pools_) {
    if (const Pool::Member* first = pool.sides[1 - smaller_side_].first_unmatched)
      by_node.emplace(first->node, &pool);
  }
  // Padding is there from the start, so it cannot come out of rows that all have a match.
  bool may_be_padded = false;
  for (const auto& [node, pool] : by_node) {
    may_be_padded |= !pool->sides[1 - smaller_side_].first_unmatched->stems_from_rows;
    const bool is_new = !may_be_padded && std::ranges::any_of(pool->sides[smaller_side_].members,
                                                              &Pool::Member::is_doubtful);
    if (!is_new && !pool->differs()) continue;
    first_to_differ_ = pool;
    return;
  }
}

Pool* Pools::find(uint64_t key) {
  const auto found = pools_.find(key);
  return found != pools_.end() ? &found->second : nullptr;
}

}  // namespace simple_trace::diff
