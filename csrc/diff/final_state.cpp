#include "diff/final_state.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "diff/divergence.h"

namespace simple_trace::diff {
namespace {

using Status = History::Status;

constexpr size_t kMaxListsWaiting = 4;
constexpr std::string_view kOwnResults =
    "the runs end with results that have no counterpart: compute with the whole result before "
    "tracing ends";

// Finds among a run's live tensors one with given values.
class TensorsBySize {
 public:
  TensorsBySize(const LiveTensors& live_tensors, Tolerance tolerance) : tolerance_(tolerance) {
    for (const StatePtr& state : live_tensors.contents) {
      if (!state->known) continue;
      fingerprints_.insert(state->fingerprint);
      by_size_[state->size].push_back(state.get());
    }
  }

  [[nodiscard]] bool has(const TensorState& state) const {
    constexpr size_t kMostTried = 1000;
    const auto found = by_size_.find(state.size);
    if (!state.known || found == by_size_.end()) return false;
    const auto newest = std::span(found->second).last(std::min(found->second.size(), kMostTried));
    return fingerprints_.contains(state.fingerprint) ||
           std::ranges::any_of(
               newest, [&](const TensorState* other) { return tolerance_.accepts(state, *other); });
  }

 private:
  Tolerance tolerance_;
  std::unordered_set<uint64_t> fingerprints_;
  std::unordered_map<int64_t, std::vector<const TensorState*>> by_size_;
};

std::unordered_set<uint64_t> pairs_in(const LiveTensors& live_tensors) {
  std::unordered_set<uint64_t> pairs;
  for (const StatePtr& state : live_tensors.contents) pairs.insert(state->history.pair);
  pairs.erase(0);
  return pairs;
}

bool is_nan_in_both(const StatePtr& state) {
  return state->only_nan && state->history.pair != 0 && state->producer.op != nullptr &&
         !state->producer.op->has(Fact::FillsWithArgument);
}

}  // namespace

void FinalState::add(size_t side, const Node& node, bool is_paired) {
  Run& run = runs_[side];
  run.last_call = node.id;
  if (node.results.empty()) return;
  const Node::Result& first = node.results[0];
  run.last_view = node.is_view() && !is_paired ? first.state : nullptr;
  if (node.is_view()) return;
  run.is_last_paired = is_paired || node.has_exact_match;
  run.last_result = first.contents ? first.contents : first.state;
}

void FinalState::add(size_t side, LiveTensors live_tensors) {
  runs_[side].waiting.push_back(std::move(live_tensors));
  if (!runs_[1 - side].waiting.empty() || runs_[side].waiting.size() > kMaxListsWaiting)
    judge_oldest_lists();
}

void FinalState::judge_oldest_lists() {
  for (Run& run : runs_) {
    if (run.waiting.empty()) continue;
    run.latest = std::move(run.waiting.front());
    run.waiting.pop_front();
  }
  for (const size_t side : {0, 1})
    mark_surviving_differences(runs_[side].latest, runs_[1 - side].latest);
}

void FinalState::mark_surviving_differences(const LiveTensors& own,
                                            const LiveTensors& other) const {
  const TensorsBySize others(other, tolerance_);
  const auto kept_there = pairs_in(other);
  const StatePtr& last_a = runs_[0].last_result;
  const StatePtr& last_b = runs_[1].last_result;
  const bool ends_agree = last_a && last_b && last_a->floating && last_a->size > 1 &&
                          tolerance_.accepts(*last_a, *last_b);
  for (const StatePtr& state : own.contents) {
    const History& history = state->history;
    if (history.divergences.empty() || history.status == Status::Agrees) continue;
    // The runs may have come back together through ops that have no counterparts.
    if (history.status == Status::Unknown && others.has(*state)) continue;
    for (const auto& divergence : history.divergences) {
      // Autograd keeps activations that a port lays out in another way, and one run may keep a
      // longer table. Neither has other values.
      const Difference& cause = divergence->root->difference;
      const bool is_only_arranged =
          cause.permuted || (cause.other_size && !kept_there.contains(history.pair));
      if (is_only_arranged && divergence->is_consumed && ends_agree) continue;
      if (own.are_alive) divergence->make_final();
      divergence->root->unproved = true;
    }
  }
  // A recording follows storages, so it cannot tell whether a view of a living one is alive.
  for (const StatePtr& view : own.views) {
    if (view->history.status != Status::Differs || (view->used && ends_agree)) continue;
    for (const auto& divergence : view->history.divergences) divergence->root->unproved = true;
  }
}

// The first call of this run that changed a result which the other run has kept as it was.
std::optional<Difference> FinalState::lasting_change(size_t side, Comparison& comparison) const {
  const LiveTensors& other = runs_[1 - side].latest;
  const TensorsBySize others(other, tolerance_);
  const auto kept_here = pairs_in(runs_[side].latest);
  const auto kept_there = pairs_in(other);
  for (const StatePtr& state : runs_[side].latest.contents) {
    const Change* change = state->history.change.get();
    if (change == nullptr || state->uninitialised || !kept_there.contains(change->shared) ||
        kept_here.contains(change->shared) || others.has(*state)) {
      continue;
    }
    // A result of another size may be just a statistic.
    if (!change->in_place && (!change->before || change->before->size != state->size)) {
      comparison.cast_doubt(kOwnResults);
      continue;
    }
    return Difference{.kind = change->in_place ? DiffKind::Overwritten : DiffKind::OtherOp,
                      .a = side == 0 ? change->call : runs_[0].last_call,
                      .b = side == 1 ? change->call : runs_[1].last_call,
                      .only_a = side == 0,
                      .only_b = side == 1,
                      .ends_run = true};
  }
  return std::nullopt;
}

// Each run ends with a result of its own, such as a sum in one and a mean in the other.
std::optional<Difference> FinalState::other_last_results(Comparison& comparison) const {
  for (const size_t side : {0, 1}) {
    const Run& run = runs_[side];
    if (run.is_last_paired || run.last_result->uninitialised ||
        TensorsBySize(runs_[1 - side].latest, tolerance_).has(*run.last_result)) {
      return std::nullopt;
    }
  }
  const TensorState& a = *runs_[0].last_result;
  const TensorState& b = *runs_[1].last_result;
  const Similarity similarity = a.size == b.size ? tolerance_.compare(a, b) : Similarity::Unknown;
  if (similarity == Similarity::Unknown) comparison.cast_doubt(kOwnResults);
  if (similarity != Similarity::Different || a.producer.op == nullptr || b.producer.op == nullptr)
    return std::nullopt;
  return Difference{.kind = DiffKind::OtherOp,
                    .a = a.producer.id,
                    .b = b.producer.id,
                    .only_a = true,
                    .only_b = true,
                    .distance = distance(a, b)};
}

std::optional<Difference> FinalState::finish(const std::array<bool, 2>& goes_on,
                                             Comparison& comparison) {
  while (!runs_[0].waiting.empty() || !runs_[1].waiting.empty()) judge_oldest_lists();
  for (Run& run : runs_) {
    std::vector<StatePtr>& results = run.latest.contents;
    if (std::ranges::any_of(results, is_nan_in_both) ||
        (run.last_result && is_nan_in_both(run.last_result)))
      comparison.cast_doubt(kEndsInNan);
    if (!run.latest.are_alive) results.clear();
    // Nothing has used it, so it is final even if it has been freed.
    if (run.last_result && !run.last_result->used) results.push_back(run.last_result);
  }
  for (const size_t side : {0, 1}) {
    const TensorState* view = runs_[side].last_view.get();
    if (view != nullptr && view->whole && view->order != view->whole->order &&
        !runs_[1 - side].last_view && !goes_on[side])
      comparison.cast_doubt(kOwnResults);
    if (auto change = goes_on[side] ? std::nullopt : lasting_change(side, comparison))
      return change;
  }
  return goes_on[0] == goes_on[1] ? other_last_results(comparison) : std::nullopt;
}

}  // namespace simple_trace::diff
