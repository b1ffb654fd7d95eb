#include "diff/rows/final_results.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>

#include "diff/causes.h"
#include "diff/excuses.h"
#include "report/report.h"

namespace simple_trace::diff {
namespace {

constexpr size_t kMaxReadsWaiting = 100'000;
// A mismatch of rows explains more, so a differing result counts as later than any of those.
constexpr uint64_t kAfterAllNodes = uint64_t{1} << 62;

// A micro-batch's loss has no counterpart, but the sum of a step's losses has.
bool cover_the_same_data(const TensorState& a, const TensorState& b) {
  const double share_a = lineage_of(a).share;
  const double share_b = lineage_of(b).share;
  return a.role.text() == kGradientRole || b.role.text() == kGradientRole || share_a == 0 ||
         share_b == 0 || std::abs(share_a - share_b) <= 1e-6 * share_a;
}

// A tensor that was put together from parts may have other padding, so its rows count instead.
bool is_put_together(const TensorState& state) {
  return !lineage_of(state).is_made_alike && lineage_of(state).has_matched_rows;
}

// A running sum of the mean losses of micro-batches is a multiple of the one for whole batches.
bool is_multiple(const TensorState& a, const TensorState& b, double rtol) {
  if (a.norm <= 0 || b.norm <= 0) return false;
  const double ratio = std::max(a.norm, b.norm) / std::min(a.norm, b.norm);
  return ratio > 1.5 && std::abs(ratio - std::round(ratio)) <= rtol * ratio;
}

void keep_earlier(std::optional<RowMismatch>& kept, const RowMismatch& found) {
  if (!kept || found.node < kept->node) kept = found;
}

}  // namespace

void FinalResults::add_read(const RowRun& run) {
  const Node& node = *run.node;
  const size_t side = run.side;
  // A library reads values to choose its path, as when it checks whether there is any padding.
  if (node.results.empty() || node.site->file != node.site->caller_file) return;
  // The call that made the value says more than the one that printed it, unless a view chose it.
  const TensorState* given = node.inputs.empty() ? nullptr : node.inputs[0].get();
  const bool is_whole =
      given != nullptr && given->producer.op != nullptr && given->stored().size == given->size;
  const Read read{node.results[0].state, is_whole ? given->producer : node.producer()};
  const ShapeCounts::Group& group = run.group;
  auto& waiting = waiting_[group.key];
  if (group.calls[0] != group.calls[1] || waiting[side].size() == kMaxReadsWaiting) {
    if (!add_alone(side, *read.state)) add_to_series(side, read);
    if (group.is_in_both) note_change(side, *read.state);
    return;
  }
  waiting[side].push_back(read);
  if (waiting[1 - side].empty()) return;
  compare({waiting[0].front(), waiting[1].front()}, /*are_read=*/true);
  for (auto& queue : waiting) queue.pop_front();
}

void FinalResults::add_to_series(size_t side, const Read& read) {
  const TensorState& state = *read.state;
  const Lineage& lineage = lineage_of(state);
  if (!lineage.regrouped) return;
  Series& series = runs_[side].series[read.call.site->id];
  const auto count = static_cast<double>(state.size);
  const double weight = lineage.share > 0 ? count * lineage.weight : count;
  series = {read.call, series.count + count, series.sum + count * state.mean,
            series.weights + weight, series.weighted_sum + weight * state.mean};
}

// The program adds such numbers up where no op shows it, so each usual way is tried.
void FinalResults::compare_series() {
  const auto are_close = [&](double x, double y) {
    return std::abs(x - y) <= tolerance_.rtol * std::max(std::abs(x), std::abs(y));
  };
  for (const size_t side : {0, 1}) {
    for (const auto& [site, own] : runs_[side].series) {
      const bool agrees =
          std::ranges::any_of(runs_[1 - side].series, [&, &a = own](const auto& entry) {
            const Series& b = entry.second;
            return are_close(a.sum, b.sum) || are_close(a.sum / a.count, b.sum / b.count) ||
                   are_close(a.weighted_sum / a.weights, b.weighted_sum / b.weights);
          });
      has_agreement_ |= agrees;
      if (!agrees) runs_[side].unchecked = own.call;
    }
  }
}

bool FinalResults::note_mismatch(size_t side, const TensorState& state) {
  const Lineage& lineage = lineage_of(state);
  const auto& mismatch = lineage.mismatch;
  if (!mismatch) return false;
  Run& run = runs_[side];
  if (!run.mismatch || mismatch->node < run.mismatch->node) run.mismatch = mismatch;
  // In the forward pass, other results that agree are no excuse: only a successor is.
  const bool is_lasting = mismatch->difference.pair.phase == Phase::Forward &&
                          (!mismatch->is_excused || !lineage.could_excuse(state));
  run.mismatch_at = std::max(run.mismatch_at, is_lasting ? UINT64_MAX : state.stored().serial);
  return true;
}

void FinalResults::note_change(size_t side, const TensorState& state) {
  const Lineage& lineage = lineage_of(state);
  if (!runs_[side].change && state.floating && state.size > 1 && lineage.share == 0)
    runs_[side].change = lineage.change;
}

void FinalResults::add_choice(const RowRun& run, const TensorState& choice) {
  if (run.group.is_in_both && !run.node->inputs.empty())
    note_change(run.side, *run.node->inputs[0]);
  const Lineage& lineage = lineage_of(choice);
  if (note_mismatch(run.side, choice)) return;
  if (lineage.share > 0) runs_[run.side].unchecked = run.node->producer();
  has_agreement_ |= lineage.share == 0 && lineage.regrouped && lineage.stems_from_rows;
}

bool FinalResults::add_alone(size_t side, const TensorState& state) {
  const Lineage& lineage = lineage_of(state);
  Run& run = runs_[side];
  if (state.uninitialised) return false;
  ends_in_nan_ |= state.only_nan && lineage.regrouped;
  run.has_own_results |= lineage.has_no_counterpart;
  has_difference_ |=
      lineage.could_excuse(state) && side == smaller_side_ && state.floating && state.size > 1;
  if (lineage.reordering && !state.used) keep_earlier(reordering_, *lineage.reordering);
  if (note_mismatch(side, state)) return false;
  // Indices that were chosen from rows that agree, such as tokens, agree too.
  const bool are_chosen = state.counts && lineage.stems_from_rows && lineage.share == 0;
  const bool agrees =
      lineage.regrouped && !state.has_nan && (lineage.has_matched_rows || are_chosen);
  has_agreement_ |= agrees;
  return agrees;
}

void FinalResults::note_agreement(const TensorState& a, const TensorState& b) {
  is_order_restored_ |= a.size > 1 && (lineage_of(a).reordering || lineage_of(b).reordering);
  const bool in_detail = a.producer.phase == Phase::Forward && agree_in_detail(a, b, tolerance_);
  for (const size_t side : {0, 1}) {
    const TensorState& state = side == 0 ? a : b;
    const Lineage& lineage = lineage_of(state);
    if (lineage.could_excuse(state) && in_detail) {
      lineage.mismatch->is_excused = true;
    } else {
      note_mismatch(side, state);
    }
  }
  if (!lineage_of(a).regrouped && !lineage_of(b).regrouped) return;
  has_agreement_ = true;
  if (!a.trainable && a.producer.phase != Phase::Backward && a.role.empty()) return;
  weights_agree_ = true;
  runs_[0].agreed_at = std::max(runs_[0].agreed_at, a.serial);
  runs_[1].agreed_at = std::max(runs_[1].agreed_at, b.serial);
}

void FinalResults::note_difference(const std::array<Read, 2>& results, bool is_total) {
  const TensorState& a = *results[0].state;
  const TensorState& b = *results[1].state;
  const TensorState& smaller = *results[smaller_side_].state;
  const Lineage& lineage = lineage_of(smaller);
  RowMismatch found{{.kind = DiffKind::FinalResult,
                     .a = results[0].call.id,
                     .b = results[1].call.id,
                     .distance = distance(a, b),
                     .permuted = a.shape == b.shape && are_permuted(a, b)},
                    kAfterAllNodes + smaller.stored().serial};
  found.is_cause_hidden = true;
  has_difference_ = true;
  name_parameter(a, b, found.difference);
  if (lineage.last_agreement.op != nullptr)
    found.difference.last_agreement = {smaller_side_, lineage.last_agreement};
  if (lineage.mismatch) {
    found = *lineage.mismatch;
  } else if (lineage.suspect && lineage.suspect->is_collapse) {
    found = *lineage.suspect;
  } else if (found.difference.permuted) {
    for (const Read& result : results) {
      if (const auto& reordering = lineage_of(*result.state).reordering) found = *reordering;
    }
  }
  keep_earlier(is_total ? differing_total_ : differing_, found);
}

bool FinalResults::compare(const std::array<Read, 2>& results, bool are_read) {
  const TensorState& a = *results[0].state;
  const TensorState& b = *results[1].state;
  const Similarity similarity = a.size == b.size ? tolerance_.compare(a, b) : Similarity::Unknown;
  if (similarity <= Similarity::Close && !a.only_nan) {
    note_agreement(a, b);
    return true;
  }
  const bool is_total = a.size == 1 && (lineage_of(a).is_total || lineage_of(b).is_total);
  const bool may_be_padded = !are_read && (is_put_together(a) || is_put_together(b)) &&
                             !(a.shape == b.shape && are_permuted(a, b));
  if (similarity == Similarity::Different && !a.uninitialised && !b.uninitialised &&
      cover_the_same_data(a, b) && !may_be_padded &&
      !(is_total && is_multiple(a, b, tolerance_.rtol)) && results[0].call.op != nullptr &&
      results[1].call.op != nullptr) {
    note_difference(results, is_total);
    return false;
  }
  for (const size_t side : {0, 1}) {
    if (!add_alone(side, *results[side].state) && are_read) add_to_series(side, results[side]);
    if (are_read) note_change(side, *results[side].state);
  }
  return false;
}

void FinalResults::compare_ends(const std::array<End, 2>& ends) {
  const std::array last{ends[0].last_result, ends[1].last_result};
  std::map<uint64_t, std::array<std::vector<StatePtr>, 2>> by_origin;
  for (const size_t side : {0, 1}) {
    for (const StatePtr& state : ends[side].live_tensors.contents) {
      const uint64_t origin = lineage_of(*state).origin;
      if (ends[side].live_tensors.are_alive && origin != 0)
        by_origin[combine(origin, state->size)][side].push_back(state);
    }
  }
  const auto compare_kept = [&](const StatePtr& a, const StatePtr& b) {
    if (!compare({Read{a, a->producer}, Read{b, b->producer}}, /*are_read=*/false)) return;
    // If the very last tensors agree, rows that differed on the way did not matter.
    if (a == last[0] && b == last[1] && a->floating && a->size > 1)
      runs_[0].agreed_at = runs_[1].agreed_at = UINT64_MAX;
  };
  bool are_last_paired = false;
  for (const auto& [origin, both] : by_origin) {
    const bool are_paired = both[0].size() == both[1].size();
    for (size_t i = 0; are_paired && i < both[0].size(); ++i) {
      compare_kept(both[0][i], both[1][i]);
      are_last_paired |= both[0][i] == last[0] || both[1][i] == last[1];
    }
    for (size_t side = 0; !are_paired && side < 2; ++side) {
      for (const StatePtr& state : both[side]) add_alone(side, *state);
    }
  }
  if (are_last_paired || !last[0] || !last[1]) return;
  // Two ways to compute a result may have no op in common at their ends.
  if (last[0]->shape == last[1]->shape && last[0]->size > 1) return compare_kept(last[0], last[1]);
  for (const size_t side : {0, 1}) {
    if (!last[side]->used) note_change(side, *last[side]);
  }
  std::array<bool, 2> are_unchecked{};
  for (const size_t side : {0, 1})
    are_unchecked[side] =
        !last[side]->used && !add_alone(side, *last[side]) && lineage_of(*last[side]).regrouped;
  const uint64_t origin = lineage_of(*last[0]).origin;
  const bool are_alike =
      are_unchecked[0] && are_unchecked[1] && origin == lineage_of(*last[1]).origin;
  const auto apart = are_alike ? shape_counts_.distance_of_sums(origin) : std::nullopt;
  if (apart > kShareThatSumsShow * tolerance_.rtol)
    return note_difference({Read{last[0], last[0]->producer}, Read{last[1], last[1]->producer}},
                           /*is_total=*/false);
  has_agreement_ |= apart.has_value();
  for (size_t side = 0; !apart && side < 2; ++side) {
    if (are_unchecked[side]) runs_[side].unchecked = last[side]->producer;
  }
}

void FinalResults::note_doubts(const std::array<End, 2>& ends, Comparison& comparison) const {
  if (ends_in_nan_) comparison.cast_doubt(kEndsInNan);
  if (reordering_) {
    const Producer& call = reordering_->difference.pair;
    comparison.cast_doubt(fmt::format(
        "the runs give the same rows in another order, from {} on: if the program restores the "
        "order, let it join its results into one tensor while tracing",
        location_text(*call.op, call.where())));
  }
  if (!ends[0].live_tensors.are_alive || !ends[1].live_tensors.are_alive)
    comparison.cast_doubt(
        "a recording does not say which tensors were alive at its end: record both runs to their "
        "ends");
  if (const auto& call = runs_[1].unchecked; call && runs_[0].unchecked && !weights_agree_) {
    comparison.cast_doubt(fmt::format("the results of {} have no match in the other run",
                                      location_text(*call->op, call->where())));
  }
  if (!has_agreement_)
    comparison.cast_doubt(
        "the runs have no final result in common: keep or print the results while tracing");
  for (const size_t side : {0, 1}) {
    const Run& run = runs_[side];
    if (side == smaller_side_ && run.mismatch && run.mismatch_at >= run.agreed_at)
      comparison.cast_doubt("a final result that only one run has stems from rows that differ");
    if (run.change) {
      comparison.cast_doubt(
          fmt::format("only {} passes its results through call #{}, after which they could not be "
                      "compared: join them into one tensor while tracing",
                      "ab"[side], run.change->text()));
    }
    if (run.has_own_results && run.agreed_at == 0)
      comparison.cast_doubt(
          fmt::format("{} has results for data that {} left out", "ab"[side], "ab"[1 - side]));
  }
}

void FinalResults::finish(const std::array<End, 2>& ends, Comparison& comparison) {
  compare_ends(ends);
  compare_series();
  const auto rows_decide = [](const Run& run) {
    return run.mismatch && run.mismatch_at >= run.agreed_at;
  };
  if (std::ranges::all_of(runs_, rows_decide))
    keep_earlier(differing_, *runs_[smaller_side_].mismatch);
  // In training a total is only a log, and it may be scaled in any way.
  if (differing_total_ && !ends[0].trains) keep_earlier(differing_, *differing_total_);
  if (differing_ || has_agreement_) comparison.note_final_result(has_difference_);
  if (is_order_restored_) reordering_.reset();
  // The program itself may have sorted its data, but not what the model made of them.
  if (!differing_ && reordering_ && reordering_->stems_from_module) differing_ = reordering_;
  note_doubts(ends, comparison);
}

}  // namespace simple_trace::diff
