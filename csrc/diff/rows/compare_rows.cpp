#include "diff/rows/compare_rows.h"

#include <algorithm>

#include "diff/excuses.h"
#include "diff/module_distances.h"
#include "diff/rows/final_results.h"
#include "diff/rows/one_sided_work.h"
#include "diff/rows/pools.h"
#include "diff/rows/row_run.h"
#include "diff/rows/row_tree.h"

namespace simple_trace::diff {
namespace {

// Kernels add in another order when the shapes change, so rows are never equal bit for bit.
constexpr double kLeastTolerance = 1e-5;
// How long a result is watched for a use, before it counts as final.
constexpr size_t kMaxResultsWatched = 200'000;

// The call of the other run that had the same rows as inputs, as far as can be told.
const Pool::Member& counterpart_of(const Pool::Member& member, const Pool::Side& own,
                                   const Pool::Side& other, uint64_t nearest_node) {
  if (own.members.size() == other.members.size())
    return other.members[&member - own.members.data()];
  const auto after = std::ranges::upper_bound(other.members, nearest_node, {}, &Pool::Member::node);
  const auto unmatched = std::find_if(
      after, other.members.end(), [](const Pool::Member& member) { return member.unmatched > 0; });
  if (unmatched != other.members.end()) return *unmatched;
  return after != other.members.end() ? *after : other.members.back();
}

Omission omission_of(const TensorState& state) {
  if (state.only_nan) return Omission::Nan;
  if (state.uninitialised) return Omission::Uninitialised;
  return state.known ? Omission::NoCounterpart : Omission::NoValues;
}

// An op that only moves rows does not change whether they match.
void pass_matches_on(const Node& node, const TensorState& result, Lineage& lineage) {
  if (!node.reads && !node.is_view() &&
      !node.op->has(Fact::Joins, Fact::Copies, Fact::Clones, Fact::Selects))
    return;
  for (const StatePtr& input : node.inputs) {
    // A view with a pool has found nothing in the other run, and may be a column of the same
    // length.
    const bool keeps_rows = result.size == input->size || (result.row_length == input->row_length &&
                                                           (lineage.pool == 0 || !node.is_view()));
    lineage.has_matched_rows |=
        keeps_rows && input->floating && lineage_of(*input).has_matched_rows;
    lineage.has_no_counterpart |= lineage_of(*input).has_no_counterpart;
  }
}

// Reads one run again once the rows are matched, and follows the unmatched ones to its results.
class ResultTracker {
 public:
  ResultTracker(const std::filesystem::path& path, size_t side, const CompareOptions& options,
                const ShapeCounts& shape_counts, Pools& pools, FinalResults& finals,
                Comparison& comparison)
      : run(path, side, shape_counts, options),
        pools_(pools),
        finals_(finals),
        comparison_(comparison) {}

  // Adds the next node, and returns false at the end. Pools hold only the first `updates` steps.
  bool add_next(uint64_t updates, ModuleDistances* modules) {
    const bool has_node = run.advance();
    while (auto newer = run.stream.take_live_tensors(run.count)) {
      for (const StatePtr& state : end.live_tensors.contents) finals_.add_alone(run.side, *state);
      end.live_tensors = *std::move(newer);
    }
    if (run.node) add(*run.node, run.updates < updates, modules);
    while (unused_.size() > (has_node ? kMaxResultsWatched : 0)) stop_watching_oldest();
    return has_node;
  }

  RowRun run;
  OneSidedWork one_sided{run};
  FinalResults::End end;

 private:
  void add(const Node& node, bool is_pooled, ModuleDistances* modules) {
    end.trains |= node.phase == Phase::Backward;
    std::optional<Omission> omission;
    std::optional<double> apart;
    for (size_t i = 0; i < node.results.size(); ++i) {
      const TensorState& result = *node.results[i].state;
      Lineage lineage = derive_lineage(run, i);
      Pool* pool = lineage.pool != 0 && is_pooled ? pools_.find(lineage.pool) : nullptr;
      const Pool::Member* member = pool != nullptr ? pool->sides[run.side].take_next() : nullptr;
      if (member != nullptr) {
        judge(node, result, *pool, *member, lineage);
        // Shorter rows match others by chance.
        if (std::cmp_greater_equal(result.row_length, stats::kRowSums))
          judge_order(node, *pool, *member, lineage);
      } else {
        pass_matches_on(node, result, lineage);
      }
      if (lineage.share > 0 || result.size == 1) lineage.reordering = nullptr;
      if (i == 0) one_sided.add(node, pool, member, lineage);
      if (i == 0 && member != nullptr) {
        apart = member->distance;
        if (member->unmatched > 0 && !pool->differs()) omission = Omission::NoCounterpart;
      } else if (i == 0) {
        const bool was_dropped =
            lineage.lacking_pool != 0 || (lineage.pool != 0 && (!is_pooled || pool != nullptr));
        omission = was_dropped ? Omission::TooManyRows : omission_of(result);
      }
      set_lineage(node, i, std::move(lineage));
      if (result.counts && node.op->has(Fact::Chooses, Fact::ChoosesIfItGivesIndices))
        finals_.add_choice(run, result);
    }
    if (node.reads) {
      finals_.add_read(run);
    } else if (!node.is_view() && !node.results.empty()) {
      count(omission);
      end.last_result = node.results[0].state;
      if (std::ranges::none_of(node.results, &Node::Result::in_place)) watch(node);
    }
    if (modules != nullptr) modules->add(0, node, apart);
  }

  void count(std::optional<Omission> omission) {
    if (omission) comparison_.omit(*omission);
    if (omission == Omission::NoCounterpart)
      ++(run.side == 0 ? comparison_.only_a : comparison_.only_b);
    if (!omission && run.side == pools_.smaller_side()) ++comparison_.pairs;
  }

  void watch(const Node& node) {
    auto& results = unused_.emplace_back();
    for (const Node::Result& result : node.results) results.push_back(result.state);
    if (unused_.size() < thin_out_at_) return;
    std::erase_if(unused_,
                  [](const auto& each) { return std::ranges::any_of(each, &TensorState::used); });
    thin_out_at_ = 2 * unused_.size() + 1000;
  }

  void stop_watching_oldest() {
    if (std::ranges::none_of(unused_.front(), &TensorState::used))
      finals_.add_alone(run.side, *unused_.front()[0]);
    unused_.pop_front();
  }

  void judge(const Node& node, const TensorState& result, const Pool& pool,
             const Pool::Member& member, Lineage& lineage) const {
    // If a run has repeated a row in place of another, only the other run has an unmatched one.
    const bool differs =
        pool.differs() &&
        (member.unmatched > 0 || (member.is_doubtful && pool.sides[run.side].unmatched == 0));
    if (differs) {
      lineage.may_be_rounding = (lineage.may_be_rounding || !lineage.mismatch) &&
                                member.distance < kMostRounding * comparison_.tolerance.rtol;
      if (lineage.proof == Proof::Partial) lineage.proof = Proof::Complete;  // it shows again
      if (lineage.mismatch && node.phase == Phase::Forward) lineage.mismatch->is_excused = false;
    }
    if (differs && !lineage.mismatch) {
      // A row computed at a wrong position equals the row of another position, so the error shows
      // only where that row is combined with others.
      const bool meets =
          lineage.suspect && std::ranges::any_of(node.inputs, [](const StatePtr& input) {
            return lineage_of(*input).stems_from_rows && !lineage_of(*input).suspect;
          });
      lineage.mismatch = meets ? lineage.suspect : mismatch_at(node, pool, member, lineage);
    } else if (!differs && member.unmatched == 0) {
      if (lineage.could_excuse(result) &&
          is_telling(result, member.distance, comparison_.tolerance))
        std::exchange(lineage.mismatch, nullptr)->is_excused |= node.phase == Phase::Forward;
      if (member.is_doubtful && &pool == pools_.first_to_differ() &&
          run.side == pools_.smaller_side())
        lineage.suspect = mismatch_at(node, pool, member, lineage);
    }
    lineage.has_matched_rows = !differs && member.unmatched < member.rows;
    lineage.has_no_counterpart = member.unmatched == member.rows && !node.is_view();
    if (lineage.has_matched_rows) lineage.last_agreement = node.producer();
    lineage.nearest_node = member.nearest_node;
  }

  void judge_order(const Node& node, const Pool& pool, const Pool::Member& member,
                   Lineage& lineage) const {
    if (member.is_reordered && !lineage.reordering) {
      auto reordering = mismatch_at(node, pool, member, lineage);
      reordering->difference.kind = DiffKind::Order;
      reordering->is_cause_hidden = false;
      reordering->stems_from_module = node.has_input_from_module();
      lineage.reordering = std::move(reordering);
    } else if (!member.is_reordered && (member.rows > 1 || !node.is_view())) {
      lineage.reordering = nullptr;
    }
  }

  [[nodiscard]] std::shared_ptr<RowMismatch> mismatch_at(const Node& node, const Pool& pool,
                                                         const Pool::Member& member,
                                                         const Lineage& lineage) const {
    const Pool::Member& other = counterpart_of(member, pool.sides[run.side],
                                               pool.sides[1 - run.side], lineage.nearest_node);
    using enum Difference::Kind;
    const double size =
        std::min(squared_distance(member.weights, {}), squared_distance(other.weights, {}));
    const bool other_weights =
        size > 0 && squared_distance(member.weights, other.weights) >
                        comparison_.tolerance.rtol * comparison_.tolerance.rtol * size;
    Difference difference{.kind = node.draws_random_numbers ? Random
                                  : other_weights           ? Weights
                                  : member.settings != other.settings && member.call == node.id
                                      ? Argument
                                      : Rows,
                          .a = run.side == 0 ? member.call : other.call,
                          .b = run.side == 0 ? other.call : member.call,
                          .pair = node.producer(),
                          .by_gradient = member.call != node.id,
                          .work = node.work(),
                          .indices = lineage.stems_from_rows ? std::nullopt : lineage.indices};
    const auto is_regrouped = [](const StatePtr& input) {
      return input->floating && lineage_of(*input).regrouped;
    };
    const auto is_matched = [](const StatePtr& input) {
      return lineage_of(*input).regrouped && lineage_of(*input).has_matched_rows;
    };
    const bool is_cause_hidden = std::ranges::any_of(node.inputs, is_regrouped) &&
                                 std::ranges::none_of(node.inputs, is_matched);
    if (member.unmatched > 0) difference.distance = member.distance;
    return std::make_shared<RowMismatch>(RowMismatch{std::move(difference), run.count,
                                                     run.group.key, lineage.stems_from_rows,
                                                     is_cause_hidden, !pool.differs()});
  }

  Pools& pools_;
  FinalResults& finals_;
  Comparison& comparison_;
  std::deque<std::vector<StatePtr>> unused_;  // the results of calls, as far as is known yet
  size_t thin_out_at_ = 0;
};

// Rows show a difference only where both runs have rows to compare, and its cause may lie before.
Difference locate(const RowMismatch& mismatch, const std::array<ResultTracker, 2>& runs,
                  const ShapeCounts& shape_counts, double rtol) {
  Difference difference = mismatch.difference;
  uint64_t group = mismatch.group;
  const auto blame_first_calls = [&](DiffKind kind, uint64_t other_group) {
    group = other_group;
    difference = {kind, shape_counts.first_call(0, group), shape_counts.first_call(1, group)};
  };
  const auto leak =
      runs[0].one_sided.first_leak ? runs[0].one_sided.first_leak : runs[1].one_sided.first_leak;
  if (mismatch.is_cause_hidden && leak) {
    blame_first_calls(DiffKind::Padding, *leak);
    return difference;
  }
  // In training, every total differs as soon as one update does.
  if (mismatch.is_cause_hidden && !runs[0].end.trains) {
    const uint64_t by_sums = shape_counts.first_with_other_sums(rtol).value_or(group);
    if (by_sums != group) blame_first_calls(DiffKind::Totals, by_sums);
  }
  const auto in_a = runs[0].one_sided.change_before(group);
  const auto in_b = runs[1].one_sided.change_before(group);
  if ((difference.kind != DiffKind::Rows && difference.kind != DiffKind::Totals) ||
      (!in_a && !in_b))
    return difference;
  return {.kind = DiffKind::OtherOp,
          .a = in_a.value_or(difference.a),
          .b = in_b.value_or(difference.b),
          .only_a = in_a.has_value(),
          .only_b = in_b.has_value(),
          .distance = difference.distance,
          .indices = difference.indices};
}

}  // namespace

Comparison compare_rows(const std::array<std::filesystem::path, 2>& paths,
                        const ShapeCounts& shape_counts, Tolerance tolerance,
                        const CompareOptions& options) {
  Comparison comparison;
  comparison.by_rows = true;
  comparison.tolerance = tolerance;
  comparison.tolerance.rtol = std::max(tolerance.rtol, kLeastTolerance);
  Pools pools;
  const uint64_t updates = fill(pools, paths, shape_counts, options, comparison);
  pools.match(comparison.tolerance.rtol);

  FinalResults finals(shape_counts, comparison.tolerance, pools.smaller_side());
  ModuleDistances modules(comparison.tolerance.rtol);
  std::array<ResultTracker, 2> runs{
      ResultTracker(paths[0], 0, options, shape_counts, pools, finals, comparison),
      ResultTracker(paths[1], 1, options, shape_counts, pools, finals, comparison)};
  // The runs are read side by side, so that few of the values that they read wait for each other.
  constexpr int kNodesInTurn = 1000;
  for (std::array ended{false, false}; !ended[0] || !ended[1];) {
    const size_t side =
        ended[0] || (!ended[1] && runs[1].run.reader.progress() < runs[0].run.reader.progress())
            ? 1
            : 0;
    ModuleDistances* wanted =
        options.by_module && side == pools.smaller_side() ? &modules : nullptr;
    for (int i = 0; i < kNodesInTurn && !ended[side]; ++i)
      ended[side] = !runs[side].add_next(updates, wanted);
  }
  finals.finish({runs[0].end, runs[1].end}, comparison);
  if (const auto& differing = finals.differing())
    comparison.first = locate(*differing, runs, shape_counts, comparison.tolerance.rtol);
  comparison.modules = modules.finish();
  return comparison;
}

}  // namespace simple_trace::diff
