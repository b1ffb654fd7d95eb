#include "diff/final_state.h"

#include <algorithm>

#include "diff/history.h"

namespace simple_trace::diff {
namespace {

using Status = History::Status;

constexpr size_t kMaxListsWaiting = 4;
constexpr std::string_view kOwnResults =
    "the runs end with results that have no counterpart: compute with the whole result before "
    "tracing ends";

bool is_nan_in_both(const StatePtr& state) {
  return state->only_nan && state->history.pair != 0 && state->producer.op != nullptr &&
         !state->producer.op->has(Fact::FillsWithArgument);
}

}  // namespace

void FinalState::add(size_t side, const Node& node, bool is_paired) {
  Run& run = runs_[side];
  run.last_call = node.id;
  run.ends_with_error = node.raised;
  if (node.results.empty()) return;
  const Node::Result& first = node.results[0];
  run.last_view = node.is_view() && !is_paired ? first.state : nullptr;
  if (node.is_view()) return;
  run.is_last_paired = is_paired || node.has_exact_match;
  run.is_last_a_write = first.replaced != nullptr;
  run.last_result = first.contents();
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
    run.kept = {};
    for (const StatePtr& state : run.latest.contents) run.kept.add(*state);
  }
  for (const size_t side : {0, 1}) mark_surviving_differences(side);
}

// A successor does not excuse a value that the program keeps.
void FinalState::mark_surviving_differences(size_t side) {
  const LiveTensors& own = runs_[side].latest;
  if (!own.are_alive) return;
  for (const StatePtr& state : own.contents) {
    const History& history = state->history;
    if (history.divergences.empty() || history.status == Status::Agrees) continue;
    // The runs may have come back together through ops that have no counterparts, or have loaded
    // their tensors in another order.
    if ((history.status != Status::Differs || !state->stems_from_module) && keeps(1 - side, *state))
      continue;
    for (const auto& divergence : history.divergences) {
      // Autograd keeps the steps of a formula, which a port may write in another way.
      const bool is_kept = divergence->is_firm && (divergence->is_same_line || !state->in_graph);
      if (is_kept) divergence->make_final();
      if (is_kept && history.status == Status::Differs && state->floating)
        divergence->root->may_be_loading = false;
      keeps_a_difference_ |= (is_kept || !state->used) && history.status == Status::Differs;
    }
  }
}

// The first call of this run that changed a result which the other run has kept as it was.
std::optional<Difference> FinalState::lasting_change(size_t side, Comparison& comparison) const {
  for (const StatePtr& state : runs_[side].latest.contents) {
    const Change* change = state->history.change.get();
    if (change == nullptr || !change->stored_before || state->uninitialised ||
        !keeps(1 - side, *change->stored_before) || keeps(side, *change->stored_before) ||
        keeps(1 - side, *state)) {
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

// The final results that nothing in the other run was compared with, or equals.
std::vector<const TensorState*> FinalState::own_results(size_t side) const {
  const Run& run = runs_[side];
  std::vector<const TensorState*> own;
  const auto add = [&](const TensorState& state) {
    if (!state.uninitialised && state.producer.op != nullptr && !keeps(1 - side, state))
      own.push_back(&state);
  };
  for (const StatePtr& state : run.latest.contents) {
    const Change* change = state->history.change.get();
    if (change != nullptr && change->before && !state->used && state->floating &&
        !state->trainable && state != run.last_result)
      add(*state);
  }
  if (!run.is_last_paired) add(*run.last_result);
  return own;
}

// Each run ends with a result of its own, such as a sum in one and a mean in the other.
std::optional<Difference> FinalState::other_results(Comparison& comparison) const {
  const std::array own{own_results(0), own_results(1)};
  if (own[0].empty() || own[1].empty()) return std::nullopt;
  const TensorState& a = *own[0].back();
  const TensorState& b = *own[1].back();
  const Similarity similarity = a.size == b.size ? tolerance_.compare(a, b) : Similarity::Unknown;
  if (similarity == Similarity::Unknown) comparison.cast_doubt(kOwnResults);
  if (similarity != Similarity::Different) return std::nullopt;
  const auto start = [](const TensorState& state) {
    return state.history.change ? state.history.change->call : state.producer.id;
  };
  return Difference{.kind = DiffKind::OtherOp,
                    .a = start(a),
                    .b = start(b),
                    .only_a = true,
                    .only_b = true,
                    .distance = distance(a, b)};
}

std::optional<Difference> FinalState::first_difference(const std::array<bool, 2>& goes_on,
                                                       Comparison& comparison) const {
  const auto& [a, b] = runs_;
  if (a.ends_with_error != b.ends_with_error) {
    return Difference{.kind = DiffKind::Raised,
                      .a = a.last_call,
                      .b = b.last_call,
                      .only_a = a.ends_with_error,
                      .only_b = b.ends_with_error};
  }
  for (const size_t side : {0, 1}) {
    const TensorState* view = runs_[side].last_view.get();
    if (view != nullptr && view->whole && view->order != view->whole->order &&
        !runs_[1 - side].last_view && !goes_on[side])
      comparison.cast_doubt(kOwnResults);
    if (auto change = goes_on[side] ? std::nullopt : lasting_change(side, comparison))
      return change;
  }
  if (goes_on[0] != goes_on[1]) return std::nullopt;
  const auto& left = a.latest.returned;
  const auto& right = b.latest.returned;
  if (a.last_result && b.last_result && left.size == right.size && left.shape != right.shape &&
      left.size == static_cast<double>(a.last_result->size) &&
      tolerance_.accepts(*a.last_result, *b.last_result)) {
    return Difference{DiffKind::OtherShape, left.call, right.call};
  }
  return other_results(comparison);
}

void FinalState::note_outcome(Comparison& comparison) const {
  if (keeps_a_difference_) comparison.note_final_result(/*differs=*/true);
  const TensorState* a = runs_[0].last_result.get();
  const TensorState* b = runs_[1].last_result.get();
  if (a == nullptr || b == nullptr || a->size != b->size || a->only_nan || a->size < 0) return;
  if (const Similarity last = tolerance_.compare(*a, *b); last != Similarity::Unknown)
    comparison.note_final_result(last == Similarity::Different);
}

// Whether the run ends by writing to a tensor that the other run has already put to use.
bool FinalState::ends_with_scratch(size_t side) const {
  const Run& run = runs_[side];
  const Change* change = run.last_result->history.change.get();
  if (!run.is_last_a_write || change == nullptr || !change->stored_before) return false;
  const TensorState* other = runs_[1 - side].last_result.get();
  return other == nullptr || other->used || !tolerance_.accepts(*change->stored_before, *other);
}

std::optional<Difference> FinalState::finish(const std::array<bool, 2>& goes_on,
                                             Comparison& comparison) {
  while (!runs_[0].waiting.empty() || !runs_[1].waiting.empty()) judge_oldest_lists();
  for (const size_t side : {0, 1}) {
    Run& run = runs_[side];
    std::vector<StatePtr>& results = run.latest.contents;
    if (std::ranges::any_of(results, is_nan_in_both) ||
        (run.last_result && is_nan_in_both(run.last_result)))
      comparison.cast_doubt(kEndsInNan);
    if (!run.latest.are_alive) {
      run.kept = {};
      results.clear();
    }
    // What no op has used may have been saved before it was freed.
    if (run.last_result && !run.last_result->used && !ends_with_scratch(side)) {
      results.push_back(run.last_result);
      run.kept.add(*run.last_result);
    }
  }
  std::optional<Difference> first = first_difference(goes_on, comparison);
  if (first) comparison.note_final_result(/*differs=*/true);
  note_outcome(comparison);
  return first;
}

}  // namespace simple_trace::diff
