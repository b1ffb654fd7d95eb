#include "analysis/diff/rows/final_results.h"

#include <algorithm>
#include <cmath>

#include "analysis/diff/causes.h"

namespace simple_trace::analysis::diff {
namespace {

constexpr size_t kMaxReadsWaiting = 100'000;

bool have_same_share(const Lineage& a, const Lineage& b) {
  return std::abs(a.share - b.share) <= 1e-6 * a.share;
}

// A running sum of the mean losses of micro-batches is a multiple of the one for whole batches.
bool is_multiple(const Datum& a, const Datum& b, double rtol) {
  if (a.size != 1 || a.norm <= 0 || b.norm <= 0) return false;
  const double ratio = std::max(a.norm, b.norm) / std::min(a.norm, b.norm);
  return ratio > 1.5 && std::abs(ratio - std::round(ratio)) <= rtol * ratio;
}

// A parting is the better explanation, and of two the earlier.
void keep_better(std::optional<Parting>& kept, const Parting& found) {
  if (!kept || found.node < kept->node) kept = found;
}

}  // namespace

void FinalResults::add_read(size_t side, const Node& node, uint64_t key) {
  // A library reads values to choose its path, as when it checks whether there is any padding.
  if (node.results.empty() || node.site->file != node.site->caller_file) return;
  const DatumPtr& datum = node.results[0].datum;
  if (key == 0 || reads_[key][side].size() == kMaxReadsWaiting) return add_alone(side, *datum);
  auto& waiting = reads_[key];
  waiting[side].push_back({datum, node.maker()});
  if (waiting[1 - side].empty()) return;
  compare(*waiting[0].front().datum, *waiting[1].front().datum,
          {waiting[0].front().call, waiting[1].front().call});
  for (auto& queue : waiting) queue.pop_front();
}

void FinalResults::add_alone(size_t side, const Datum& datum) {
  const Lineage& lineage = lineage_of(datum);
  if (datum.uninitialised) return;
  ends_in_nan_ |= datum.only_nan && lineage.regrouped;
  if (!lineage.parting) {
    // Indices that were chosen from rows that agree, such as tokens, agree too.
    has_agreement_ |= lineage.regrouped && !datum.has_nan &&
                      (lineage.has_matched_rows || (datum.counts && lineage.stems_from_rows));
    return;
  }
  Alone& alone = alone_[side];
  if (!alone.parting || lineage.parting->node < alone.parting->node)
    alone.parting = lineage.parting;
  alone.serial = std::max(alone.serial, datum.whole ? datum.whole->serial : datum.serial);
}

void FinalResults::note_agreement(const Datum& a, const Datum& b) {
  if (!lineage_of(a).regrouped && !lineage_of(b).regrouped) return;
  ends_in_nan_ |= a.only_nan;
  has_agreement_ = true;
  if (a.trainable || a.maker.phase == Phase::Backward)
    weights_agree_at_ = {std::max(weights_agree_at_[0], a.serial),
                         std::max(weights_agree_at_[1], b.serial)};
}

void FinalResults::compare(const Datum& a, const Datum& b, const std::array<Maker, 2>& calls) {
  const std::array<const Lineage*, 2> lineages{&lineage_of(a), &lineage_of(b)};
  const Likeness likeness = a.size == b.size ? tolerance_.compare(a, b) : Likeness::Unknown;
  if (likeness <= Likeness::Close && !a.has_nan) return note_agreement(a, b);
  const bool permuted = likeness == Likeness::Different && a.shape == b.shape && are_permuted(a, b);
  // A tensor that was put together from parts may have other padding, so its rows count instead.
  const bool has_other_parts = std::ranges::any_of(lineages, [](const Lineage* lineage) {
    return !lineage->is_made_alike && lineage->has_matched_rows;
  });
  const bool is_total = a.size == 1 && (lineages[0]->is_total || lineages[1]->is_total);
  const bool is_gradient = a.role.text() == kGradientRole || b.role.text() == kGradientRole;
  if (likeness != Likeness::Different || a.uninitialised || b.uninitialised ||
      (!is_gradient && !have_same_share(*lineages[0], *lineages[1])) ||
      (has_other_parts && !permuted) || (is_total && is_multiple(a, b, tolerance_.rtol)) ||
      calls[0].op == nullptr || calls[1].op == nullptr) {
    add_alone(0, a);
    return add_alone(1, b);
  }
  Parting found{{.kind = Difference::Kind::FinalResult,
                 .a = calls[0].id,
                 .b = calls[1].id,
                 .distance = distance(a, b),
                 .permuted = permuted},
                UINT64_MAX};
  name_parameter(a, b, found.difference);
  const Lineage& smaller = *lineages[smaller_side_];
  if (const auto& cause = smaller.parting ? smaller.parting : smaller.suspect) found = *cause;
  keep_better(is_total ? differing_total_ : differing_, found);
}

void FinalResults::compare_leftovers(const std::array<Leftovers, 2>& leftovers,
                                     const std::array<DatumPtr, 2>& last) {
  std::map<uint64_t, std::array<std::vector<const Datum*>, 2>> by_origin;
  for (const size_t side : {0, 1}) {
    for (const DatumPtr& datum : leftovers[side].contents) {
      const uint64_t origin = lineage_of(*datum).origin;
      if (leftovers[side].are_alive && origin != 0)
        by_origin[combine(origin, datum->size)][side].push_back(datum.get());
    }
  }
  bool are_last_paired = false;
  for (const auto& [origin, both] : by_origin) {
    const bool are_paired = both[0].size() == both[1].size();
    for (size_t i = 0; are_paired && i < both[0].size(); ++i) {
      compare(*both[0][i], *both[1][i], {both[0][i]->maker, both[1][i]->maker});
      are_last_paired |= both[0][i] == last[0].get() || both[1][i] == last[1].get();
    }
    for (size_t side = 0; !are_paired && side < 2; ++side) {
      for (const Datum* datum : both[side]) add_alone(side, *datum);
    }
  }
  // Two ways to compute a result may have no op in common at their ends.
  if (!are_last_paired && last[0] && last[1] && last[0]->shape == last[1]->shape &&
      last[0]->size > 1)
    compare(*last[0], *last[1], {last[0]->maker, last[1]->maker});
}

void FinalResults::finish(const std::array<Leftovers, 2>& leftovers,
                          const std::array<DatumPtr, 2>& last, bool trains,
                          Comparison& comparison) {
  compare_leftovers(leftovers, last);
  // If the weights have come out the same, the rows that differed on the way did not matter.
  const bool rows_decide = std::ranges::all_of(std::array{0, 1}, [&](size_t side) {
    return alone_[side].parting && alone_[side].serial >= weights_agree_at_[side];
  });
  if (rows_decide) keep_better(differing_, *alone_[smaller_side_].parting);
  // In training a total is only a log, and it may be scaled in any way.
  if (differing_total_ && !trains) keep_better(differing_, *differing_total_);
  if (differing_) comparison.first = differing_->difference;

  if (ends_in_nan_) comparison.cast_doubt(kEndsInNan);
  if (!leftovers[0].are_alive || !leftovers[1].are_alive)
    comparison.cast_doubt("a recording does not say which tensors were alive at its end");
  if (!has_agreement_) comparison.cast_doubt("the runs have no final result in common");
  const Alone& smaller = alone_[smaller_side_];
  if (smaller.parting && smaller.serial >= weights_agree_at_[smaller_side_])
    comparison.cast_doubt("a final result that only one run has stems from rows that differ");
}

}  // namespace simple_trace::analysis::diff
