#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <set>

#include "catch.h"
#include "diff/alignment.h"
#include "diff/difference_tracker.h"
#include "diff/rows/row_tree.h"
#include "diff/view_order.h"
#include "stats/measure.h"

namespace simple_trace::diff {
namespace {

TensorState state_of(const std::vector<float>& numbers) {
  const std::array sizes{std::ssize(numbers)};
  const std::array strides{int64_t{1}};
  constexpr stats::Wanted kAll{true, true, true};
  const stats::TensorStats stats =
      measure({numbers.data(), stats::Scalar::Float32, sizes, strides}, kAll).stats(kAll);
  TensorState state;
  state.fingerprint = stats.hash.value();
  state.known = true;
  state.size = sizes[0];
  state.norm = stats.summary.value().norm;
  state.sketch = stats.sketch;
  return state;
}

TEST_CASE("The estimated distance is within the stated error, whatever the difference looks like") {
  // Noise, a shift of all, one column of 64, one row, a single number, and every other sign.
  const int pattern = GENERATE(range(0, 6));
  std::mt19937 random(pattern);
  std::normal_distribution<float> normal;
  std::vector<double> ratios;
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<float> a(size_t{64} * (20 + trial));
    std::ranges::generate(a, [&] { return normal(random); });
    std::vector<float> b = a;
    const size_t chosen = random() % 20;
    double squares = 0;
    for (size_t i = 0; i < a.size(); ++i) {
      const std::array<bool, 6> applies{true,        true,      i % 64 == chosen, i / 64 == chosen,
                                        i == chosen, i % 2 == 0};
      const float change = pattern == 0 ? normal(random) / 100 : pattern == 5 ? -2 * a[i] : 0.01F;
      b[i] += applies[pattern] ? change : 0;
      squares += std::pow(b[i] - a[i], 2);
    }
    const TensorState left = state_of(a);
    const TensorState right = state_of(b);
    ratios.push_back(distance(left, right).value() * std::max(left.norm, right.norm) /
                     std::sqrt(squares));
  }
  const auto within = [&](double low, double high) {
    return std::ranges::count_if(ratios, [&](double ratio) { return ratio > low && ratio < high; });
  };
  CHECK(within(0.8, 1.2) >= 130);
  CHECK(within(0.5, 1.6) >= 197);
}

Node node_of(uint64_t name, uint64_t values) {
  Node node;
  node.op = &Op::intern(Symbol("aten::op"), Symbol("CPU"), 0);
  node.site = &kUnknownSite;
  node.name = node.shapes = name;
  node.values = values;
  node.results.push_back({std::make_shared<TensorState>()});
  TensorState& state = *node.results[0].state;
  state.fingerprint = values;
  state.known = true;
  state.size = static_cast<int64_t>(name);
  return node;
}

TEST_CASE("Runs are aligned across insertions, whether or not their values still agree") {
  const bool diverged = GENERATE(false, true);
  std::mt19937_64 random(0);
  Window a;
  Window b;
  std::vector<std::pair<size_t, size_t>> expected;
  for (int i = 0; i < 1500; ++i) {
    for (Window* side : {&a, &b}) {
      const size_t extra = random() % 500 == 0 ? 300 : random() % 20 == 0 ? 2 : 0;
      for (size_t n = 0; n < extra; ++n) side->push_back(node_of(side == &a ? 100 : 200, random()));
    }
    const uint64_t name = 2 + random() % 20;
    const uint64_t values = random();
    expected.emplace_back(a.size(), b.size());
    a.push_back(node_of(name, values));
    b.push_back(node_of(name, values + (diverged && i > 100 ? 1 : 0)));
  }
  std::vector<std::pair<size_t, size_t>> found;
  for (const Match& match : align(a, b, {}, /*at_end=*/true)) found.emplace_back(match.a, match.b);
  CHECK(found == expected);
}

TEST_CASE("The verdict is the same whether or not the nodes are still alive") {
  const bool keeps_nodes = GENERATE(false, true);
  const bool last_one_heals = GENERATE(false, true);
  constexpr uint64_t kDifferences = 500;
  Comparison comparison;
  DifferenceTracker tracker({}, comparison);
  Window kept;
  for (uint64_t i = 1; i <= kDifferences; ++i) {
    std::array differing{node_of(2, 2 * i), node_of(2, 2 * i + 1)};
    std::array equal{node_of(3, 0), node_of(3, 0)};
    for (const size_t side : {0, 1}) {
      differing[side].id.index = i;
      differing[side].results[0].in_place = true;
      equal[side].inputs = {differing[side].results[0].state};
    }
    tracker.add_pair(differing[0], differing[1]);
    if (i < kDifferences || last_one_heals) tracker.add_pair(equal[0], equal[1]);
    if (keeps_nodes) std::ranges::move(differing, std::back_inserter(kept));
  }
  tracker.finish();
  CHECK(comparison.first_healed.value().a.index == 1);
  CHECK(comparison.healed == kDifferences - (last_one_heals ? 0 : 1));
  CHECK((comparison.first ? comparison.first->a.index : 0) == (last_one_heals ? 0 : kDifferences));
}

// A tensor of that shape whose axes lie in memory in that order, outermost first.
TensorInfo laid_out(const std::vector<int64_t>& shape, const std::array<size_t, 3>& in_memory) {
  TensorInfo tensor;
  tensor.shape = shape;
  tensor.strides.resize(3);
  int64_t stride = 1;
  for (size_t i = 3; i-- > 0; stride *= shape[in_memory[i]]) tensor.strides[in_memory[i]] = stride;
  return tensor;
}

TEST_CASE("A view's order depends on which elements it takes, and not on where they lie") {
  const std::vector<int64_t> shape{4, 6, 5};
  std::array<size_t, 3> in_memory{0, 1, 2};
  std::map<std::array<size_t, 3>, uint64_t> orders;
  do {
    const TensorInfo base = laid_out(shape, in_memory);
    std::array<size_t, 3> permutation{0, 1, 2};
    do {
      TensorInfo view = base;
      for (size_t d = 0; d < 3; ++d) {
        view.shape[d] = shape[permutation[d]] - (permutation[d] == 1 ? 2 : 0);
        view.strides[d] = base.strides[permutation[d]];
      }
      view.offset = base.strides[1];
      const uint64_t order = BaseLayout(base).order_within(view);
      CHECK(order == orders.try_emplace(permutation, order).first->second);
    } while (std::ranges::next_permutation(permutation).found);
  } while (std::ranges::next_permutation(in_memory).found);
  std::set<uint64_t> distinct{0};
  for (const auto& [permutation, order] : orders) distinct.insert(order);
  CHECK(distinct.size() == 7);
}

TEST_CASE("The tree finds a row within reach whenever there is one") {
  std::mt19937 random(0);
  const auto any_row = [&] {
    stats::RowSums row;
    // Few distinct numbers, so that there are many ties and copies.
    std::ranges::generate(row, [&] { return static_cast<float>(random() % 12); });
    return row;
  };
  std::vector<stats::RowSums> rows(3000);
  std::ranges::generate(rows, any_row);
  const RowTree tree(rows);
  const double reach = GENERATE(0.0, 1.0);
  int within_reach = 0;
  for (int trial = 0; trial < 500; ++trial) {
    const stats::RowSums sought = any_row();
    RowTree::Nearest best{0, INFINITY};
    tree.search(sought, reach, best);
    const bool has_one = std::ranges::any_of(
        rows, [&](const stats::RowSums& row) { return squared_distance(row, sought) <= reach; });
    REQUIRE((squared_distance(rows[best.row], sought) <= reach) == has_one);
    within_reach += has_one ? 1 : 0;
    const auto near = std::ranges::count_if(
        rows, [&](const stats::RowSums& row) { return squared_distance(row, sought) <= reach; });
    REQUIRE(tree.has_several_near(sought, reach) == (near > 1));
  }
  CHECK((within_reach > 20 && within_reach < 480));
}

}  // namespace
}  // namespace simple_trace::diff
