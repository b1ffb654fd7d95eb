#include "analysis/diff/rows/census.h"

#include <algorithm>

namespace simple_trace::analysis::diff {
namespace {

constexpr size_t kMaxEntries = 500'000;
// An op such as unbind has a result for each row.
constexpr size_t kMaxResultsToldApart = 4;
constexpr double kLeastShareInOtherShapes = 0.1;

uint64_t shape_key(const Node& node, size_t result) {
  const Datum& datum = *node.results[result].datum;
  return combine(combine(datum.size, datum.row_length), std::min(result, kMaxResultsToldApart));
}

template <class Map>
typename Map::mapped_type found_in(const Map& map, uint64_t key) {
  const auto found = map.find(key);
  return found != map.end() ? found->second : typename Map::mapped_type{};
}

}  // namespace

void Census::Tally::add(const Tally& other) {
  for (const size_t side : {0, 1}) {
    calls[side] += other.calls[side];
    inputs[side] = {std::min(inputs[side].first, other.inputs[side].first),
                    std::max(inputs[side].second, other.inputs[side].second)};
  }
}

void Census::add(size_t side, const Node& node) {
  Tally one;
  uint64_t inputs = 0;
  for (const DatumPtr& input : node.inputs) inputs = combine(inputs, input->size);
  one.calls[side] = 1;
  one.inputs[side] = {inputs, inputs};
  for (size_t result = 0; result < node.results.size(); ++result) {
    const Entry fresh{node.work(), node.source(), shape_key(node, result), node.is_view()};
    const uint64_t key = combine(fresh.source, fresh.shape);
    if (entries_.size() < kMaxEntries || entries_.contains(key))
      entries_.try_emplace(key, fresh).first->second.tally.add(one);
  }
}

uint64_t Census::key_of(uint64_t work, uint64_t source) const {
  return found_in(sources_, source) == std::array{true, true} ? source : work;
}

void Census::finish() {
  for (const auto& [key, entry] : entries_) {
    for (const size_t side : {0, 1}) sources_[entry.source][side] |= entry.tally.calls[side] > 0;
  }
  for (const auto& [key, entry] : entries_)
    tallies_[combine(key_of(entry.work, entry.source), entry.shape)].add(entry.tally);
  for (const auto& [key, entry] : std::exchange(entries_, {})) {
    const uint64_t group = key_of(entry.work, entry.source);
    const Tally& tally = tallies_[combine(group, entry.shape)];
    for (const size_t side : {0, 1}) {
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

Census::Group Census::group_of(const Node& node) const {
  const uint64_t key = key_of(node.work(), node.source());
  const auto calls = found_in(groups_, key).calls;
  return {key, calls[0] > 0 && calls[1] > 0, key != node.work()};
}

Census::Tally Census::tally_of(const Node& node, size_t result) const {
  return found_in(tallies_, combine(key_of(node.work(), node.source()), shape_key(node, result)));
}

std::array<uint64_t, 2> Census::calls_like(const Node& node) const {
  return found_in(groups_, key_of(node.work(), node.source())).calls;
}

}  // namespace simple_trace::analysis::diff
