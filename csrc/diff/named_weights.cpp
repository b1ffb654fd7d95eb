#include "diff/named_weights.h"

#include "diff/causes.h"

namespace simple_trace::diff {

void NamedWeights::add(size_t side, const Node& node) {
  if (first_difference || node.weight.empty() || node.is_view()) return;
  for (const StatePtr& input : node.inputs) {
    if (!input->is_weight() || input->stored().stems_from_module) continue;
    auto& uses = first_uses_[input->parameter.id()];
    if (uses[side].is_seen) continue;
    uses[side] = {input, node.id, true};
    if (!uses[1 - side].is_seen) continue;
    const StatePtr a = std::move(uses[0].weight);
    const StatePtr b = std::move(uses[1].weight);
    // Either run may see it through a transpose.
    const TensorState& left = a->sketched();
    const TensorState& right = b->sketched();
    if (left.shape != right.shape || left.is_contiguous != right.is_contiguous ||
        tolerance_.compare(left, right) != Similarity::Different)
      continue;
    first_difference = {.kind = DiffKind::Weights,
                        .a = uses[0].call,
                        .b = uses[1].call,
                        .equal_inputs = false,
                        .distance = distance(left, right)};
    return name_parameter(*a, *b, *first_difference);
  }
}

}  // namespace simple_trace::diff
