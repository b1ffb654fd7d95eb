#include "diff/rows/one_sided_work.h"

#include <algorithm>

#include "diff/excuses.h"

namespace simple_trace::diff {
namespace {

// A cache or a batch needs ops of its own that join or store rows.
bool changes_rows(const Node& node) {
  const TensorState& result = *node.results[0].state;
  if (node.reads || node.phase != Phase::Forward ||
      node.op->has(Fact::Joins, Fact::CopiesInto, Fact::WritesAtIndices, Fact::WritesSlices))
    return false;
  return std::ranges::any_of(node.inputs, [&](const StatePtr& input) {
    // Outside a module, each way to group the data works out its positions in its own way.
    const bool is_shared =
        result.floating ? input->floating &&
                              (lineage_of(*input).regrouped || lineage_of(*input).stems_from_rows)
                        : input->dtype == result.dtype && !node.site->module.empty() &&
                              lineage_of(*input).origin != 0;
    return is_shared && input->size == result.size && input->fingerprint != result.fingerprint;
  });
}

bool mixes_along_rows(const Node& node) {
  if (node.op->has(Fact::Convolution))
    return node.inputs.size() > 1 && node.inputs[1]->row_length > 1;
  // A norm also returns the statistics that it took, and a pooling the places that it chose.
  return node.results.size() > 1 && node.results[1].state->size > 0 && !node.results[1].in_place;
}

}  // namespace

void OneSidedWork::add(const Node& node, const Pool* pool, const Pool::Member* member,
                       Lineage& lineage) {
  const ShapeCounts::Group& group = run_.group;
  if (group.is_in_both && !node.results[0].state->floating && lineage.change)
    lineage.change_of_integers = lineage.change;
  const std::optional<CallId> before = lineage.change ? lineage.change : lineage.change_of_integers;
  const bool may_differ =
      member == nullptr || member->unmatched > 0 || (member->is_doubtful && before);
  if (group.is_in_both && may_differ) changes_.try_emplace(group.key, before);
  // Padding makes earlier calls look as if they differed.
  if (lineage.mismatch && lineage.mismatch->difference.pair.id == node.id &&
      mismatched_.insert(group.key).second)
    changes_[group.key] = before;
  if ((!group.is_in_both || adds_rows(node, pool, member, lineage)) && changes_rows(node)) {
    if (!lineage.change) lineage.change = node.id;
  } else if (member != nullptr && lineage.has_matched_rows) {
    lineage.change.reset();
    if (!node.weight.empty() && member->unmatched == 0 && lineage.stems_from_rows)
      lineage.change_of_integers.reset();
  }
  if (member != nullptr) lineage.has_extra_rows = member->unmatched > 0;
  if (!first_leak && node.phase == Phase::Forward && !node.inputs.empty() && !node.is_view())
    follow_padding(node, lineage);
}

// Whether an op that both runs have in this module is called once more here.
bool OneSidedWork::adds_rows(const Node& node, const Pool* pool, const Pool::Member* member,
                             const Lineage& lineage) const {
  if (member == nullptr) {
    return lineage.pool != 0 && std::ranges::any_of(node.inputs, [](const StatePtr& input) {
             return input->floating && !input->is_weight() && lineage_of(*input).has_matched_rows;
           });
  }
  return member->unmatched > 0 && (member->unmatched == member->rows || !lineage.has_extra_rows) &&
         pool->sides[run_.side].row_count() > pool->sides[1 - run_.side].row_count();
}

void OneSidedWork::follow_padding(const Node& node, Lineage& lineage) {
  const TensorState& input = *node.inputs[0];
  const TensorState& result = *node.results[0].state;
  if (!run_.group.is_in_both) {
    if (node.op->has(Fact::Mul, Fact::Masks)) lineage.has_filled_padding = false;
  } else if (lineage_of(input).has_filled_padding && result.floating &&
             (mixes_along_rows(node) || reduces(node, input))) {
    first_leak = run_.group.key;
  } else if (node.op->has(Fact::Convolution) &&
             run_.shape_counts.has_padded_rows(run_.side, run_.group, result)) {
    lineage.has_filled_padding = true;
  }
}

std::optional<CallId> OneSidedWork::change_before(uint64_t group) const {
  const auto found = changes_.find(group);
  return found != changes_.end() ? found->second : std::nullopt;
}

}  // namespace simple_trace::diff
