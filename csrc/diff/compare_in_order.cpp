#include "diff/compare.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "diff/alignment.h"
#include "diff/difference_tracker.h"
#include "diff/module_distances.h"
#include "diff/node_stream.h"
#include "diff/resumption.h"
#include "diff/value_matches.h"

namespace simple_trace::diff {
namespace {

// How far the alignment looks ahead. It can fail if only one run has a stretch longer than this.
constexpr size_t kWindowNodes = 100'000;
constexpr size_t kWindowValues = 600'000;
constexpr uint64_t kFewestToJudge = 3;
constexpr double kLeastShareAlike = 0.25;

// One run's nodes that are read but not yet judged.
class Side {
 public:
  Side(size_t side, recording::Reader& reader, Evidence evidence, const std::function<void()>& tick)
      : index(side), stream_(reader, evidence), tick_(tick) {}

  // Returns whether any node is waiting.
  bool fill(size_t nodes) {
    while (!ended && window.size() < nodes && (values_ < kWindowValues || window.empty())) {
      std::optional<Node> node = stream_.next();
      ended = !node;
      if (ended) break;
      if (!first) first = node->id;
      values_ += weight_of(*node);
      window.push_back(std::move(*node));
      tick_();
    }
    return !window.empty();
  }
  void pop() {
    values_ -= weight_of(window.front());
    window.pop_front();
    ++popped_;
  }
  void drop_steps_before(int64_t step, Comparison& comparison) {
    for (; fill(1) && window.front().step < step; pop()) {
      comparison.omit(Omission::NoCounterpart);
      while (take_live_tensors()) continue;
    }
  }
  // Those that come before the window.
  std::optional<LiveTensors> take_live_tensors() { return stream_.take_live_tensors(popped_); }
  [[nodiscard]] bool has_lost_track() const { return stream_.has_lost_track(); }

  const size_t index;
  Window window;
  bool ended = false;
  std::optional<CallId> first;
  std::optional<CallId> first_unpaired;
  uint64_t unpaired = 0;
  uint64_t unpaired_in_a_row = 0;

 private:
  static size_t weight_of(const Node& node) { return node.inputs.size() + node.results.size(); }

  NodeStream stream_;
  const std::function<void()>& tick_;
  size_t values_ = 0;
  uint64_t popped_ = 0;
};

class Pairing {
 public:
  Pairing(Side& a, Side& b, Tolerance tolerance, DifferenceTracker& tracker,
          ShapeCounts& shape_counts, ModuleDistances* modules)
      : a_(a),
        b_(b),
        tolerance_(tolerance),
        tracker_(tracker),
        shape_counts_(shape_counts),
        modules_(modules) {}

  void run(const std::function<bool()>& must_stop) {
    while (a_.fill(1) && b_.fill(1)) {
      if (must_stop()) return;
      if (are_identical(a_.window.front(), b_.window.front())) {
        pair();
      } else {
        align_windows();
      }
    }
    for (Side* side : {&a_, &b_}) {
      while (side->fill(1)) skip(*side, 1);
    }
    for (Side* side : {&a_, &b_}) hand_over_live_tensors(*side);
  }

 private:
  void hand_over_live_tensors(Side& side) {
    while (auto live_tensors = side.take_live_tensors())
      tracker_.add_live_tensors(side.index, *std::move(live_tensors));
  }

  void pop(Side& side) {
    shape_counts_.add(side.index, side.window.front());
    side.pop();
    hand_over_live_tensors(side);
  }

  void pair() {
    const Node& a = a_.window.front();
    const Node& b = b_.window.front();
    tracker_.add_pair(a, b);
    if (modules_ != nullptr && !a.results.empty() && !b.results.empty()) {
      modules_->add(0, a, distance(*a.results[0].state, *b.results[0].state), b.site->module);
      modules_->add(1, b);
    }
    for (Side* side : {&a_, &b_}) {
      pop(*side);
      side->unpaired_in_a_row = 0;
    }
  }

  void skip(Side& side, size_t count) {
    for (; count > 0; --count, ++side.unpaired, ++side.unpaired_in_a_row) {
      const Node& node = side.window.front();
      if (!side.first_unpaired) side.first_unpaired = node.id;
      tracker_.add_unpaired(side.index, node);
      if (modules_ != nullptr) modules_->add(side.index, node);
      pop(side);
    }
  }

  // Only the first half is trusted, since the rest may belong with nodes that are still unread.
  void align_windows() {
    a_.fill(kWindowNodes);
    b_.fill(kWindowNodes);
    const auto trusted = [](const Side& side) {
      return side.ended ? side.window.size() : (side.window.size() + 1) / 2;
    };
    const Match limit{trusted(a_), trusted(b_)};
    std::vector<Match> matches = align(a_.window, b_.window, tolerance_, a_.ended && b_.ended);
    const auto is_trusted = [&](const Match& match) {
      return match.a < limit.a && match.b < limit.b;
    };
    // The first is taken in any case, to get past a long stretch that only one run has.
    const size_t taken =
        std::max<size_t>(std::ranges::partition_point(matches, is_trusted) - matches.begin(), 1);
    const bool has_more = taken < matches.size();
    if (has_more) matches.resize(taken);
    const Match end = has_more ? Match{matches.back().a + 1, matches.back().b + 1}
                               : Match{a_.window.size(), b_.window.size()};
    match_by_value(a_.window, b_.window, end, tolerance_, matches);
    Match next{0, 0};
    const auto skip_to = [&](const Match& place) {
      skip(a_, place.a - next.a);
      skip(b_, place.b - next.b);
    };
    for (const Match& match : matches) {
      skip_to(match);
      pair();
      next = {match.a + 1, match.b + 1};
    }
    if (has_more) return skip_to(end);
    // If only one run has ended, keep its last nodes, because the other run may still reach them.
    if (!a_.ended || b_.ended) skip(a_, limit.a - std::min(limit.a, next.a));
    if (!b_.ended || a_.ended) skip(b_, limit.b - std::min(limit.b, next.b));
  }

  Side& a_;
  Side& b_;
  Tolerance tolerance_;
  DifferenceTracker& tracker_;
  ShapeCounts& shape_counts_;
  ModuleDistances* modules_;  // null unless they are wanted
};

// `keep` cuts two recordings at different places, each in the middle of a step.
void start_at_a_common_step(Side& a, Side& b, Comparison& comparison) {
  if (!a.fill(kWindowNodes) || !b.fill(kWindowNodes)) return;
  const int64_t partial = std::max(a.window.front().step, b.window.front().step);
  const bool has_steps = std::ranges::any_of(std::array{&a, &b}, [](const Side* side) {
    return side->window.front().step != side->window.back().step;
  });
  for (Side* side : {&a, &b}) {
    if (has_steps) side->drop_steps_before(partial + 1, comparison);
  }
  comparison.notes.push_back(
      fmt::format("keep has dropped the start, so the runs may have parted before{}",
                  has_steps ? fmt::format(" step {}", partial + 1) : ""));
}

void start_where_resumed(const Resumption& resumption, Side& a, Side& b, Comparison& comparison) {
  comparison.is_resumed = true;
  const size_t whole = 1 - resumption.resumed;
  (whole == 0 ? a : b).drop_steps_before(resumption.steps[whole], comparison);
  comparison.notes.push_back(fmt::format(
      "{} begins with the weights that {} has at step {}, so its step {} is compared with that",
      "ab"[resumption.resumed], "ab"[whole], resumption.steps[whole],
      resumption.steps[resumption.resumed]));
}

// A verdict on the runs as a whole, which comes before any on single pairs.
std::optional<Difference> overall_difference(const Side& a, const Side& b,
                                             const Comparison& comparison) {
  const uint64_t shorter = comparison.pairs + std::min(a.unpaired, b.unpaired);
  if (shorter >= kFewestToJudge && !comparison.have_met &&
      static_cast<double>(comparison.alike) < kLeastShareAlike * static_cast<double>(shorter)) {
    return Difference{DiffKind::Unrelated, a.first.value_or(CallId{}), b.first.value_or(CallId{})};
  }
  if (comparison.evidence != Evidence::Ops || !a.first_unpaired || !b.first_unpaired)
    return std::nullopt;
  return Difference{.kind = DiffKind::OtherOp,
                    .a = *a.first_unpaired,
                    .b = *b.first_unpaired,
                    .only_a = true,
                    .only_b = true};
}

void note_lengths(const Side& a, const Side& b, const DifferenceTracker& tracker,
                  Comparison& comparison) {
  if ((a.unpaired_in_a_row == 0) != (b.unpaired_in_a_row == 0)) {
    const size_t longer = a.unpaired_in_a_row > 0 ? 0 : 1;
    comparison.notes.push_back(fmt::format("compared as far as {} goes; {} has {} more ops",
                                           "ab"[1 - longer], "ab"[longer],
                                           a.unpaired_in_a_row + b.unpaired_in_a_row));
  }
  if (tracker.goes_on(0) != tracker.goes_on(1)) {
    const size_t longer = tracker.goes_on(0) ? 0 : 1;
    comparison.cast_doubt(fmt::format("{} goes on after {} ends: record the same steps of both",
                                      "ab"[longer], "ab"[1 - longer]));
  }
}

}  // namespace

void compare_in_order(recording::Reader& a, recording::Reader& b, const CompareOptions& options,
                      ShapeCounts& shape_counts, Comparison& comparison) {
  Side left(0, a, comparison.evidence, options.tick);
  Side right(1, b, comparison.evidence, options.tick);
  if (a.trimmed() || b.trimmed()) {
    start_at_a_common_step(left, right, comparison);
  } else if (options.may_be_resumed && comparison.evidence >= Evidence::Sketches) {
    if (const auto resumption =
            find_resumption({a.path(), b.path()}, comparison.evidence, options.tick))
      start_where_resumed(*resumption, left, right, comparison);
  }
  if (!left.fill(1) || !right.fill(1)) {
    if (a.coverage().incomplete() || b.coverage().incomplete()) return;
    throw recording::Refusal(
        "the recordings have no ops to compare: record the same steps of both runs");
  }
  const Tolerance tolerance = comparison.tolerance;
  DifferenceTracker tracker(tolerance, comparison);
  ModuleDistances modules(tolerance.rtol);
  const auto must_start_again = [&] { return needs_larger_tolerance(options, comparison); };
  Pairing(left, right, tolerance, tracker, shape_counts, options.by_module ? &modules : nullptr)
      .run(must_start_again);
  if (must_start_again()) return;
  tracker.finish();
  comparison.modules = modules.finish();
  comparison.only_a = left.unpaired;
  comparison.only_b = right.unpaired;
  if (auto overall = overall_difference(left, right, comparison)) {
    comparison.first = std::move(overall);
  } else {
    note_lengths(left, right, tracker, comparison);
  }
  if (left.has_lost_track() || right.has_lost_track())
    comparison.coverage.skip("more tensors were alive than the diff follows");
}

}  // namespace simple_trace::diff
