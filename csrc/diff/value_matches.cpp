#include "diff/value_matches.h"

#include <algorithm>
#include <ranges>

#include "diff/excuses.h"

namespace simple_trace::diff {
namespace {

// How many nodes before and after the expected place are searched.
constexpr size_t kReach = 300;

bool is_part(const TensorState& state) {
  return state.whole && state.size < state.whole->size;
}

bool are_equal(const TensorState& a, const TensorState& b, Tolerance tolerance) {
  if (tolerance.accepts(a, b)) return agree_in_detail(a, b, tolerance);
  // A part of a fused layer's result has no sketch. Statistics round less than single numbers do.
  return (is_part(a) || is_part(b)) && a.floating && tolerance.rtol > 0 &&
         have_same_statistics(a, b, tolerance.rtol / 5);
}

// The results of one window, laid out for a quick search.
class NearbyResults {
 public:
  NearbyResults(const Window& window, size_t nodes, Tolerance tolerance) : tolerance_(tolerance) {
    for (const Node& node : window | std::views::take(nodes)) {
      starts_.push_back(entries_.size());
      for (const Node::Result& result : node.results)
        entries_.push_back({result.state->size, result.state->norm, result.state.get()});
    }
    starts_.push_back(entries_.size());
  }

  // Looks around the node at `place`.
  void mark(const Node& node, size_t place) const {
    const size_t begin = starts_[place - std::min(place, kReach)];
    const size_t end = starts_[std::min(place + kReach, starts_.size() - 1)];
    const auto nearby = std::span(entries_).subspan(begin, std::min(end - begin, 8 * kReach));
    for (const Node::Result& result : node.results) {
      TensorState& state = *result.state;
      if (!is_distinctive(state) || (node.is_view() && !is_part(state))) continue;
      state.is_matched = std::ranges::any_of(nearby, [&](const Entry& other) {
        return other.size == state.size &&
               std::abs(other.norm - state.norm) <=
                   (2 * tolerance_.rtol + 1e-5) * std::abs(state.norm) &&
               are_equal(state, *other.state, tolerance_);
      });
    }
  }

 private:
  struct Entry {
    int64_t size;
    double norm;
    const TensorState* state;
  };

  Tolerance tolerance_;
  std::vector<Entry> entries_;
  std::vector<size_t> starts_;  // of each node's entries
};

bool is_matched(const Node& node) {
  return !node.results.empty() && node.results[0].state->is_matched;
}

// Such calls are paired whatever their values, so that two layers' swapped weights show as such.
bool belong_together(const Node& a, const Node& b) {
  return a.name == b.name &&
         (a.phase == Phase::Optimizer || (!a.weight.empty() && !b.weight.empty()) ||
          (a.site->module == b.site->module && !a.site->module.empty()));
}

}  // namespace

void match_by_value(const Window& a, const Window& b, Match end, Tolerance tolerance,
                    std::vector<Match>& matches) {
  const NearbyResults in_a(a, end.a + kReach, tolerance);
  const NearbyResults in_b(b, end.b + kReach, tolerance);
  Match next{0, 0};
  const auto mark_up_to = [&](const Match& next_pair) {
    for (size_t i = next.a; i < next_pair.a; ++i)
      in_b.mark(a[i], std::min(next.b + i - next.a, next_pair.b));
    for (size_t j = next.b; j < next_pair.b; ++j)
      in_a.mark(b[j], std::min(next.a + j - next.b, next_pair.a));
    next = {next_pair.a + 1, next_pair.b + 1};
  };
  std::vector<Match> kept;
  for (const Match& match : matches) {
    mark_up_to(match);
    const Node& left = a[match.a];
    const Node& right = b[match.b];
    bool is_wrong = false;
    if (!belong_together(left, right) && !share_a_result(left, right, tolerance)) {
      in_b.mark(left, match.b);
      in_a.mark(right, match.a);
      is_wrong = left.name == right.name && left.line == right.line
                     ? is_matched(left) && is_matched(right)
                     : is_matched(left) || is_matched(right);
    }
    if (!is_wrong) kept.push_back(match);
  }
  mark_up_to(end);
  matches = std::move(kept);
}

}  // namespace simple_trace::diff
