#include "diff/rows/lineage.h"

#include <algorithm>

#include "base/leaked_singleton.h"

namespace simple_trace::diff {
namespace {

void inherit(Lineage& lineage, const Lineage& from, bool adds_up) {
  lineage.is_total |= from.is_total || (adds_up && lineage.share > 0 && from.share > 0);
  lineage.share = adds_up ? lineage.share + from.share : std::max(lineage.share, from.share);
  lineage.weight = std::max(lineage.weight, from.weight);
  lineage.regrouped |= from.regrouped;
  if (from.last_agreement.id.index >= lineage.last_agreement.id.index &&
      from.last_agreement.op != nullptr)
    lineage.last_agreement = from.last_agreement;
  lineage.stems_from_rows |= from.stems_from_rows;
  lineage.stems_from_gradient_rows |= from.stems_from_gradient_rows;
  if (!lineage.indices) lineage.indices = from.indices;
  lineage.nearest_node = std::max(lineage.nearest_node, from.nearest_node);
  if (from.mismatch) {
    lineage.may_be_rounding =
        from.may_be_rounding && (lineage.may_be_rounding || !lineage.mismatch);
    if (!lineage.mismatch || from.mismatch->node < lineage.mismatch->node)
      std::tie(lineage.mismatch, lineage.proof) = std::tie(from.mismatch, from.proof);
    if (from.mismatch == lineage.mismatch) lineage.proof = std::max(lineage.proof, from.proof);
  }
  if (from.suspect && (!lineage.suspect || from.suspect->node > lineage.suspect->node))
    lineage.suspect = from.suspect;
  if (!lineage.reordering) lineage.reordering = from.reordering;
  if (!lineage.change) lineage.change = from.change;
  if (!lineage.change_of_integers) lineage.change_of_integers = from.change_of_integers;
  lineage.has_filled_padding |= from.has_filled_padding;
  lineage.has_extra_rows |= from.has_extra_rows;
}

// A micro-batch's gradients may be scaled in any way, as long as the updates agree. And what the
// forward pass has excused, such as padding, still goes into the sums that give the gradients.
bool needs_proof(const Lineage& input, const Node& node) {
  const RowMismatch* mismatch = input.mismatch.get();
  return mismatch != nullptr && mismatch->difference.pair.phase == Phase::Forward &&
         (node.phase == Phase::Forward || !mismatch->is_excused);
}

bool pads(const Node& node) {
  return node.op->has(Fact::FillsWithArgument) && node.inputs.size() == 1 &&
         node.results[0].state->size > node.inputs[0]->size;
}

Lineage inherited_by(const Node& node, size_t side, const TensorState& result) {
  Lineage lineage;
  int64_t largest = -1;
  for (const StatePtr& input : node.inputs) {
    Lineage from = lineage_of(*input);
    if (input->trainable || !input->parameter.empty()) from.stems_from_rows = false;
    // Rows that are looked up or computed from integers start afresh.
    if (input->counts && result.floating) {
      from.stems_from_rows = false;
      from.suspect = nullptr;
      if (input->norm >= 0 && input->size > 0)
        from.indices = {side, input->producer, input->min, input->max};
    }
    if (!input->floating && result.floating) from.change.reset();
    if (needs_proof(from, node)) from.proof = std::min(from.proof, proof_by(node, *input));
    inherit(lineage, from, node.op->has(Fact::Adds, Fact::Joins));
    if (input->size > largest && from.origin != 0)
      std::tie(largest, lineage.origin) = std::pair(input->size, from.origin);
  }
  // Positions are used at once, whereas the rows of padding go through the whole model.
  if (lineage.suspect && !lineage.suspect->stems_from_rows &&
      std::ranges::any_of(node.inputs, &TensorState::trainable))
    lineage.suspect = nullptr;
  // Its new rows come from no others.
  if (pads(node)) lineage.stems_from_rows = false;
  if (node.phase != Phase::Forward) {
    lineage.suspect = nullptr;
    lineage.is_total = false;  // autograd adds up gradients, which are results in their own right
  }
  return lineage;
}

}  // namespace

const Lineage& lineage_of(const TensorState& state) {
  if (state.lineage) return *state.lineage;
  return state.whole ? lineage_of(*state.whole) : leaked_singleton([] { return Lineage(); });
}

Lineage derive_lineage(const RowRun& run, size_t result) {
  const Node& node = *run.node;
  const size_t side = run.side;
  const ShapeCounts::Group& group = run.group;
  const TensorState& state = *node.results[result].state;
  Lineage lineage = inherited_by(node, side, state);
  if (node.phase == Phase::Optimizer || state.trainable) {
    lineage.share = 0;
    lineage.stems_from_gradient_rows = false;
    lineage.indices.reset();
  }
  if (node.phase == Phase::Forward) lineage.stems_from_gradient_rows = false;
  if (!group.is_in_both) return lineage;

  const ShapeCounts::Tally tally = run.shape_counts.tally_of(group, state, result);
  if (!node.is_view()) lineage.origin = group.key;
  lineage.is_made_alike = tally.calls[0] == tally.calls[1];
  lineage.regrouped |= !lineage.is_made_alike || tally.inputs[0] != tally.inputs[1];
  if (!tally.is_in_both()) {
    if (!node.op->has(Fact::Joins) && !node.is_view()) lineage.share = 0;
  } else if (lineage.share == 0 && !lineage.is_made_alike && tally.inputs[0] != tally.inputs[1] &&
             group.calls[0] != group.calls[1] && !node.is_view() &&
             !node.op->has(Fact::Selects, Fact::Joins) && !node.op->is(Op::kPointwise) &&
             !pads(node)) {
    lineage.share = 1 / static_cast<double>(tally.calls[side]);
    lineage.begins_share = true;
    lineage.weight = node.inputs.empty() ? 1 : static_cast<double>(node.inputs[0]->size);
    if (node.op->has(Fact::NllLoss)) lineage.weight = node.results.back().state->norm;
  } else if (node.op->has(Fact::StartsBackward) && state.size == 1 && !lineage.is_made_alike) {
    lineage.share = 1 / static_cast<double>(tally.calls[side]);
  } else if (node.op->has(Fact::Div) && node.inputs.size() == 2 && node.inputs[1]->size == 1) {
    lineage.weight = node.inputs[1]->norm;
  }
  if (lineage.share == 0) lineage.is_total = false;

  // Calls on different lines that have nothing but their op in common are likely to be unrelated.
  const bool is_same_work = group.is_by_line || !node.site->module.empty() ||
                            lineage.stems_from_rows || node.phase == Phase::Optimizer ||
                            std::ranges::any_of(node.inputs, &TensorState::trainable) ||
                            node.op->has(Fact::AddsProducts, Fact::Attention, Fact::Convolution);
  if (lineage.share > 0 || !is_same_work || !state.floating || state.size == 0 ||
      state.uninitialised || state.cancelled > 0 || state.only_nan || node.reads ||
      node.op->has(Fact::Histogram)) {
    return lineage;
  }
  const uint64_t by_rows =
      combine(combine(group.key, state.row_length), node.is_view() ? 0 : result);
  if (state.rows) {
    lineage.pool = by_rows;
  } else if (!node.is_view() && state.sketch && lineage.is_made_alike) {
    lineage.pool = combine(group.key, ~state.shape);  // the whole tensor counts as one row
  } else if (!node.is_view() && state.row_length > 0) {
    lineage.lacking_pool = by_rows;
  }
  return lineage;
}

void set_lineage(const Node& node, size_t position, Lineage lineage) {
  const Node::Result& result = node.results[position];
  if (lineage.pool != 0) {
    lineage.stems_from_rows = true;
    lineage.stems_from_gradient_rows = node.phase == Phase::Backward;
    lineage.indices.reset();
  }
  result.state->rows = nullptr;
  if (result.part) {
    Lineage whole = lineage;
    if (result.replaced) inherit(whole, lineage_of(*result.replaced), /*adds_up=*/false);
    whole.is_made_alike = false;
    result.contents()->lineage = std::make_shared<Lineage>(std::move(whole));
  }
  result.state->lineage = std::make_shared<Lineage>(std::move(lineage));
}

}  // namespace simple_trace::diff
