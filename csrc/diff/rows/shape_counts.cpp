#include "diff/rows/shape_counts.h"

#include <algorithm>
#include <cmath>

namespace simple_trace::diff {
namespace {

// An op such as unbind has a result for each row.
constexpr size_t kMaxResultsToldApart = 4;
constexpr double kLeastShareInOtherShapes = 0.1;

uint64_t shape_key(const TensorState& state, size_t result) {
  return combine(combine(state.size, state.row_length), std::min(result, kMaxResultsToldApart));
}

template <class Map>
typename Map::mapped_type found_in(const Map& map, uint64_t key) {
  const auto found = map.find(key);
  return found != map.end() ? found->second : typename Map::mapped_type{};
}

}  // namespace

void ShapeCounts::Tally::add(const Tally& other) {
  for (const size_t side : {0, 1}) {
    calls[side] += other.calls[side];
    inputs[side] = {std::min(inputs[side].first, other.inputs[side].first),
                    std::max(inputs[side].second, other.inputs[side].second)};
  }
}

void ShapeCounts::Sums::add(const Sums& other) {
  count += other.count;
  sum += other.sum;
  squares += other.squares;
  shortest_row = std::min(shortest_row, other.shortest_row);
  if (other.first_serial < first_serial)
    std::tie(first_serial, first_call) = std::tie(other.first_serial, other.first_call);
}

void ShapeCounts::add(size_t side, const Node& node) {
  Tally one;
  uint64_t inputs = 0;
  for (const StatePtr& input : node.inputs) inputs = combine(inputs, input->size);
  one.calls[side] = 1;
  one.inputs[side] = {inputs, inputs};
  for (size_t result = 0; result < node.results.size(); ++result) {
    const TensorState& state = *node.results[result].state;
    const Entry fresh{node.work(), node.source(), shape_key(state, result), node.is_view()};
    const uint64_t key = combine(fresh.source, fresh.shape);
    if (entries_.size() >= kMostEntries && !entries_.contains(key)) {
      was_full = true;
      continue;
    }
    Entry& entry = entries_.try_emplace(key, fresh).first->second;
    entry.tally.add(one);
    const auto count = static_cast<double>(state.size);
    if (result == 0 && state.floating && state.serial != 0 && state.norm >= 0 &&
        !state.uninitialised)
      entry.sums[side].add({count, count * state.mean, state.norm * state.norm, state.row_length,
                            state.serial, node.id});
  }
}

uint64_t ShapeCounts::key_of(uint64_t work, uint64_t source) const {
  return found_in(sources_, source) == std::array{true, true} ? source : work;
}

void ShapeCounts::finish() {
  for (const auto& [key, entry] : entries_) {
    for (const size_t side : {0, 1}) sources_[entry.source][side] |= entry.tally.calls[side] > 0;
  }
  for (const auto& [key, entry] : entries_)
    tallies_[combine(key_of(entry.work, entry.source), entry.shape)].add(entry.tally);
  for (const auto& [key, entry] : std::exchange(entries_, {})) {
    const uint64_t group = key_of(entry.work, entry.source);
    const Tally& tally = tallies_[combine(group, entry.shape)];
    for (const size_t side : {0, 1}) {
      groups_[group].sums[side].add(entry.sums[side]);
      groups_[group].calls[side] += entry.tally.calls[side];
      groups_[group].has_own_shape[side] |= tally.calls[1 - side] == 0 && !entry.is_view;
    }
  }
  double shared = 0;
  double reshaped = 0;
  for (const auto& [key, group] : groups_) {
    const auto calls = static_cast<double>(std::min(group.calls[0], group.calls[1]));
    shared += calls;
    if (group.has_own_shape == std::array{true, true}) reshaped += calls;
  }
  finds_other_shapes_ = reshaped > kLeastShareInOtherShapes * shared;
}

std::optional<double> ShapeCounts::distance_of_sums(uint64_t group) const {
  const Totals totals = found_in(groups_, group);
  const auto& [a, b] = totals.sums;
  if (a.count == 0 || a.count != b.count || totals.has_own_shape != std::array{true, true})
    return std::nullopt;
  const double apart = std::max(std::abs(std::sqrt(a.squares) - std::sqrt(b.squares)),
                                std::abs(a.sum - b.sum) / std::sqrt(a.count));
  return apart == 0 ? 0 : apart / std::sqrt(std::max(a.squares, b.squares));
}

std::optional<uint64_t> ShapeCounts::first_with_other_sums(double rtol) const {
  double largest = 0;
  for (const auto& [key, group] : groups_)
    largest = std::max(largest, distance_of_sums(key).value_or(0));
  if (largest <= kShareThatSumsShow * rtol) return std::nullopt;
  // The op at fault may show less than a later one does, by chance.
  const double least = kShareThatSumsShow * std::min(largest, rtol);
  std::pair<uint64_t, uint64_t> first{UINT64_MAX, 0};
  for (const auto& [key, group] : groups_) {
    if (distance_of_sums(key) > least) first = std::min(first, {group.sums[0].first_serial, key});
  }
  return first.second;
}

ShapeCounts::Group ShapeCounts::group_of(const Node& node) const {
  const uint64_t key = key_of(node.work(), node.source());
  const auto calls = found_in(groups_, key).calls;
  return {key, calls[0] > 0 && calls[1] > 0, key != node.work(), calls};
}

ShapeCounts::Tally ShapeCounts::tally_of(const Group& group, const TensorState& state,
                                         size_t result) const {
  return found_in(tallies_, combine(group.key, shape_key(state, result)));
}

bool ShapeCounts::has_padded_rows(size_t side, const Group& group, const TensorState& state) const {
  const auto sums = found_in(groups_, group.key).sums;
  return state.row_length > sums[1 - side].shortest_row && sums[side].count > sums[1 - side].count;
}

CallId ShapeCounts::first_call(size_t side, uint64_t group) const {
  return found_in(groups_, group).sums[side].first_call;
}

}  // namespace simple_trace::diff
