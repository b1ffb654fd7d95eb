#include "diff/alignment.h"

#include <algorithm>
#include <bit>

namespace simple_trace::diff {
namespace {

// A stretch with more pairs than this is split at anchors before each pair is weighed.
constexpr size_t kMaxWeighedPairs = 40'000;
constexpr size_t kBlockSide = 200;
constexpr int kMaxSplits = 40;

struct Stretch {
  size_t a, a_end, b, b_end;

  [[nodiscard]] size_t pairs() const { return (a_end - a) * (b_end - b); }
};

using NodeKey = uint64_t (*)(const Node&);

uint64_t op_and_values(const Node& node) {
  return combine(node.name, node.values);
}
uint64_t phase_and_values(const Node& node) {
  return combine(op_and_values(node), static_cast<uint64_t>(node.phase));
}
uint64_t op_and_shapes(const Node& node) {
  return combine(combine(node.name, node.shapes), static_cast<uint64_t>(node.phase));
}
uint64_t module_and_op(const Node& node) {
  return combine(op_and_shapes(node), node.site->module.id());
}
uint64_t step_and_module(const Node& node) {
  return combine(module_and_op(node), node.step);
}

// Given matches in rising order of `a`, returns the longest subsequence that also rises in `b`.
std::vector<Match> longest_chain(const std::vector<Match>& matches) {
  std::vector<size_t> ends;  // for each length, the chain that ends lowest
  std::vector<size_t> previous(matches.size());
  for (size_t i = 0; i < matches.size(); ++i) {
    const auto at = std::ranges::lower_bound(ends, matches[i].b, {},
                                             [&](size_t end) { return matches[end].b; });
    previous[i] = at == ends.begin() ? i : *std::prev(at);
    if (at == ends.end()) {
      ends.push_back(i);
    } else {
      *at = i;
    }
  }
  std::vector<Match> chain(ends.size());
  for (size_t n = chain.size(), i = n > 0 ? ends.back() : 0; n-- > 0; i = previous[i])
    chain[n] = matches[i];
  return chain;
}

class Aligner {
 public:
  Aligner(const Window& a, const Window& b, Tolerance tolerance, bool at_end)
      : a_(a), b_(b), tolerance_(tolerance), at_end_(at_end) {}

  void align(Stretch stretch, int splits) {
    while (stretch.pairs() > 0 && are_identical(a_[stretch.a], b_[stretch.b]))
      matches.push_back({stretch.a++, stretch.b++});
    if (stretch.pairs() == 0) return;
    if (stretch.pairs() <= kMaxWeighedPairs) return weigh(stretch, stretch.a_end);
    if (splits > kMaxSplits) return walk(stretch);
    std::vector<Match> anchors = anchors_by(phase_and_values, stretch, /*only_unique=*/true);
    if (anchors.empty() && has_same_sites(stretch)) return walk(stretch);
    for (const NodeKey key : {step_and_module, module_and_op, op_and_shapes}) {
      if (anchors.empty()) anchors = anchors_by(key, stretch, /*only_unique=*/false);
    }
    if (anchors.empty()) return walk(stretch);
    for (const Match& anchor : anchors) {
      align({stretch.a, anchor.a, stretch.b, anchor.b}, splits + 1);
      matches.push_back(anchor);
      stretch.a = anchor.a + 1;
      stretch.b = anchor.b + 1;
    }
    align(stretch, splits + 1);
  }

  std::vector<Match> matches;

 private:
  // Whether one side is the start of the other, line for line.
  [[nodiscard]] bool has_same_sites(Stretch stretch) const {
    while (stretch.pairs() > 0 && are_same_site(a_[stretch.a], b_[stretch.b]))
      ++stretch.a, ++stretch.b;
    return stretch.pairs() == 0;
  }

  // A key that both sides have equally often pairs its nodes in order.
  [[nodiscard]] std::vector<Match> anchors_by(NodeKey key, const Stretch& stretch,
                                              bool only_unique) const {
    using Keyed = std::pair<uint64_t, size_t>;
    const auto sorted = [&](const Window& window, size_t begin, size_t end) {
      std::vector<Keyed> keyed;
      for (size_t i = begin; i < end; ++i) {
        if (!only_unique || window[i].has_exact_match) keyed.emplace_back(key(window[i]), i);
      }
      std::ranges::sort(keyed);
      return keyed;
    };
    const std::vector<Keyed> left = sorted(a_, stretch.a, stretch.a_end);
    const std::vector<Keyed> right = sorted(b_, stretch.b, stretch.b_end);
    std::vector<Match> found;
    for (size_t i = 0, j = 0; i < left.size() && j < right.size();) {
      const uint64_t lowest = std::min(left[i].first, right[j].first);
      const Match first{i, j};
      while (i < left.size() && left[i].first == lowest) ++i;
      while (j < right.size() && right[j].first == lowest) ++j;
      const size_t count = i - first.a;
      if (count != j - first.b || (only_unique && count > 1)) continue;
      for (size_t n = 0; n < count; ++n) {
        const Match match{left[first.a + n].second, right[first.b + n].second};
        if (only_unique || may_anchor(a_[match.a], b_[match.b])) found.push_back(match);
      }
    }
    std::ranges::sort(found, {}, &Match::a);
    return longest_chain(found);
  }

  // For a long stretch with no anchors. It pairs nodes one by one while their ops and lines agree,
  // and weighs them block by block elsewhere.
  void walk(Stretch stretch) {
    while (stretch.pairs() > 0) {
      if (are_same_site(a_[stretch.a], b_[stretch.b])) {
        matches.push_back({stretch.a++, stretch.b++});
        continue;
      }
      const Stretch block{stretch.a, std::min(stretch.a_end, stretch.a + kBlockSide), stretch.b,
                          std::min(stretch.b_end, stretch.b + kBlockSide)};
      const size_t before = matches.size();
      weigh(block, stretch.a + kBlockSide / 2);
      const bool found = matches.size() > before;
      stretch.a = found ? matches.back().a + 1 : block.a_end;
      stretch.b = found ? matches.back().b + 1 : block.b_end;
    }
  }

  // Takes the pairs with the greatest total affinity, as far as `a_limit`.
  void weigh(const Stretch& stretch, size_t a_limit) {
    const size_t rows = stretch.a_end - stretch.a;
    const size_t columns = stretch.b_end - stretch.b;
    best_.assign((rows + 1) * (columns + 1), 0);
    const auto best = [&](size_t i, size_t j) -> int& { return best_[i * (columns + 1) + j]; };
    for (size_t i = rows; i-- > 0;) {
      const Node& left = a_[stretch.a + i];
      auto right = b_.begin() + static_cast<ptrdiff_t>(stretch.b_end);
      for (size_t j = columns; j-- > 0;) {
        const bool last =
            at_end_ && stretch.a + i + 1 == a_.size() && stretch.b + j + 1 == b_.size();
        const int weight = affinity(left, *--right, tolerance_, last);
        best(i, j) = std::max({best(i + 1, j), best(i, j + 1), best(i + 1, j + 1) + weight});
      }
    }
    for (size_t i = 0, j = 0;
         i < rows && j < columns && best(i, j) > 0 && stretch.a + i < a_limit;) {
      // Of equally good pairs the later is taken, since the next op reads the end of a chain.
      if (best(i, j) == best(i + 1, j)) {
        ++i;
      } else if (best(i, j) == best(i, j + 1)) {
        ++j;
      } else {
        matches.push_back({stretch.a + i++, stretch.b + j++});
      }
    }
  }

  const Window& a_;
  const Window& b_;
  Tolerance tolerance_;
  bool at_end_;
  std::vector<int> best_;
};

// A table with open addressing, which takes a third of the time that sorting does.
void mark_exact_matches(Window& nodes, const Window& others) {
  std::vector<uint64_t> keys(std::bit_ceil(2 * others.size() + 1));
  const auto slot_for = [&](uint64_t key) -> uint64_t& {
    size_t slot = mix(key) & (keys.size() - 1);
    while (keys[slot] != 0 && keys[slot] != key) slot = (slot + 1) & (keys.size() - 1);
    return keys[slot];
  };
  for (const Node& other : others) slot_for(op_and_values(other)) = op_and_values(other);
  for (Node& node : nodes) node.has_exact_match |= slot_for(op_and_values(node)) != 0;
}

}  // namespace

bool are_identical(const Node& a, const Node& b) {
  return a.name == b.name && a.values == b.values && a.shapes == b.shapes;
}

std::vector<Match> align(Window& a, Window& b, Tolerance tolerance, bool at_end) {
  mark_exact_matches(a, b);
  mark_exact_matches(b, a);
  Aligner aligner(a, b, tolerance, at_end);
  aligner.align({0, a.size(), 0, b.size()}, 0);
  return std::move(aligner.matches);
}

}  // namespace simple_trace::diff
