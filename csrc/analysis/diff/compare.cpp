#include "analysis/diff/compare.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "analysis/diff/alignment.h"
#include "analysis/diff/collectives.h"
#include "analysis/diff/node_stream.h"
#include "analysis/diff/verdicts.h"
#include "format/report.h"

namespace simple_trace::analysis::diff {
namespace {

// How far the alignment looks ahead. It can fail if only one run has a stretch longer than this.
constexpr size_t kWindowNodes = 100'000;
constexpr size_t kWindowValues = 600'000;
constexpr uint64_t kFewestToJudge = 3;
constexpr double kLeastShareAlike = 0.25;

Evidence evidence_in(const Details& details) {
  if (details.figures.hash) return Evidence::Hashes;
  if (details.figures.summary) return Evidence::Summaries;
  return details.shapes ? Evidence::Structure : Evidence::Ops;
}

// One run's nodes that are read but not yet judged.
class Side {
 public:
  Side(recording::Reader& reader, Evidence evidence, const std::function<void()>& tick)
      : stream_(reader, evidence), tick_(tick) {}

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
  }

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
};

class Walk {
 public:
  Walk(Side& a, Side& b, Tolerance tolerance, Verdicts& verdicts)
      : a_(a), b_(b), tolerance_(tolerance), verdicts_(verdicts) {}

  void run() {
    while (a_.fill(1) && b_.fill(1)) {
      if (are_identical(a_.window.front(), b_.window.front())) {
        pair();
      } else {
        align_windows();
      }
    }
    for (Side* side : {&a_, &b_}) {
      while (side->fill(1)) skip(*side, 1);
    }
  }

 private:
  void pair() {
    verdicts_.add_pair(a_.window.front(), b_.window.front());
    for (Side* side : {&a_, &b_}) {
      side->pop();
      side->unpaired_in_a_row = 0;
    }
  }

  void skip(Side& side, size_t count) {
    for (; count > 0; --count, ++side.unpaired, ++side.unpaired_in_a_row) {
      if (!side.first_unpaired) side.first_unpaired = side.window.front().id;
      verdicts_.add_unpaired(side.window.front());
      side.pop();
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
    Match next{0, 0};
    for (const Match& match : align(a_.window, b_.window, tolerance_, a_.ended && b_.ended)) {
      if (next.a > 0 && (match.a >= limit.a || match.b >= limit.b)) return;
      skip(a_, match.a - next.a);
      skip(b_, match.b - next.b);
      pair();
      next = {match.a + 1, match.b + 1};
    }
    // If only one run has ended, keep its last nodes, because the other run may still reach them.
    if (!a_.ended || b_.ended) skip(a_, limit.a - std::min(limit.a, next.a));
    if (!b_.ended || a_.ended) skip(b_, limit.b - std::min(limit.b, next.b));
  }

  Side& a_;
  Side& b_;
  Tolerance tolerance_;
  Verdicts& verdicts_;
};

// `keep` cuts two recordings at different places, each in the middle of a step.
void start_at_a_common_step(Side& a, Side& b, Comparison& comparison) {
  if (!a.fill(kWindowNodes) || !b.fill(kWindowNodes)) return;
  const int64_t partial = std::max(a.window.front().step, b.window.front().step);
  const bool has_steps = std::ranges::any_of(std::array{&a, &b}, [](const Side* side) {
    return side->window.front().step != side->window.back().step;
  });
  for (Side* side : {&a, &b}) {
    while (has_steps && side->fill(1) && side->window.front().step <= partial) side->pop();
  }
  comparison.notes.push_back(
      fmt::format("keep has dropped the start, so the runs may have parted before{}",
                  has_steps ? fmt::format(" step {}", partial + 1) : ""));
}

void note_evidence(Evidence evidence, double rtol, Comparison& comparison) {
  constexpr std::string_view kRemedy =
      "record both with SIMPLE_TRACE=norms,hashes,output=run.trace";
  if (evidence == Evidence::Hashes) return;
  if (rtol > 0) throw recording::Refusal(fmt::format("--rtol needs hashes: {}", kRemedy));
  comparison.notes.push_back(fmt::format(
      "{}: {}",
      evidence == Evidence::Summaries ? "without hashes, values are compared only by their extremes"
                                      : "without values, the runs are compared only by structure",
      kRemedy));
}

}  // namespace

Comparison compare(recording::Reader& a, recording::Reader& b, double rtol,
                   const std::function<void()>& tick) {
  Comparison comparison;
  compare_collectives(a.path(), b.path(), comparison);
  if (comparison.first) return comparison;
  const Evidence evidence = std::min(evidence_in(a.details()), evidence_in(b.details()));
  note_evidence(evidence, rtol, comparison);

  Side left(a, evidence, tick);
  Side right(b, evidence, tick);
  if (a.trimmed() || b.trimmed()) start_at_a_common_step(left, right, comparison);
  if (!left.fill(1) || !right.fill(1))
    throw recording::Refusal(
        "the recordings have no ops to compare: record the same steps of both runs");
  Verdicts verdicts({rtol}, comparison);
  Walk(left, right, {rtol}, verdicts).run();
  const Outcomes outcomes = verdicts.finish();
  std::optional<Difference> overall;
  comparison.only_a = left.unpaired;
  comparison.only_b = right.unpaired;

  const uint64_t shorter = comparison.pairs + std::min(left.unpaired, right.unpaired);
  if (shorter >= kFewestToJudge &&
      static_cast<double>(comparison.alike) < kLeastShareAlike * static_cast<double>(shorter)) {
    overall = {Difference::Kind::Unrelated, *left.first, *right.first};
  } else if (evidence == Evidence::Ops && left.first_unpaired && right.first_unpaired) {
    overall = {.kind = Difference::Kind::OtherOp,
               .a = *left.first_unpaired,
               .b = *right.first_unpaired,
               .only_a = true,
               .only_b = true};
  } else if ((left.unpaired_in_a_row == 0) != (right.unpaired_in_a_row == 0)) {
    const bool a_goes_on = left.unpaired_in_a_row > 0;
    comparison.notes.push_back(fmt::format("compared as far as {} goes; {} has {} more ops",
                                           a_goes_on ? 'b' : 'a', a_goes_on ? 'a' : 'b',
                                           left.unpaired_in_a_row + right.unpaired_in_a_row));
  }
  for (const recording::Reader* reader : {&a, &b}) {
    for (const GapCount& gap : reader->gaps()) {
      comparison.has_gaps = true;
      comparison.notes.push_back(fmt::format("in {}, {}", reader == &a ? 'a' : 'b', gap_text(gap)));
    }
  }
  comparison.first = overall ? overall : outcomes.lasting ? outcomes.lasting : outcomes.doubtful;
  comparison.first_healed = outcomes.healed;
  comparison.healed = outcomes.healed_count;
  return comparison;
}

}  // namespace simple_trace::analysis::diff
