#include "diff/excuses.h"

#include <algorithm>

namespace simple_trace::diff {
namespace {

// Two different values can both overflow, so equal Infs prove nothing unless they are a mask.
bool loses_values(const Node& node, const TensorState& input, const TensorState& result) {
  const auto is_mask = [&](const StatePtr& other) {
    return other.get() != &input && other->has_inf;
  };
  return result.has_nan || (result.has_inf && !node.op->has(Fact::Masks) &&
                            std::ranges::none_of(node.inputs, is_mask));
}

}  // namespace

// A product or a convolution may also be smaller than its input, but it has a second operand.
bool reduces(const Node& node, const TensorState& input) {
  return node.results[0].state->size < input.size && !node.is_view() &&
         !node.op->has(Fact::Selects, Fact::Gathers) &&
         (node.inputs.size() == 1 || node.op->has(Fact::Averages));
}

Proof proof_by(const Node& node, const TensorState& input) {
  if (node.reads || node.results.empty()) return Proof::Nothing;
  const TensorState& result = *node.results[0].state;
  const bool shows_one_number = std::min(input.size, result.size) <= 1 && input.stored().size > 1;
  if ((input.floating && !result.floating) || shows_one_number ||
      loses_values(node, input, result)) {
    return Proof::Nothing;
  }
  const bool was_deferred = input.stored().history.status == History::Status::Deferred;
  const bool is_real_tensor = result.floating && result.size > 1;
  if ((was_deferred && !is_real_tensor) || (!result.floating && result.dtype != input.dtype))
    return Proof::Deferred;
  // A small learning rate keeps the weights within any tolerance, whatever the gradients are.
  const bool updates =
      node.results[0].in_place && (node.phase == Phase::Optimizer || result.trainable);
  return updates || reduces(node, input) ? Proof::Partial : Proof::Complete;
}

bool may_miss_difference(const Node& node, const TensorState& input) {
  constexpr double kMuchCloser = 5;
  const TensorState& whole = input.stored();
  const TensorState& result = *node.results[0].state;
  const bool is_part = input.size < whole.size || node.is_view() || node.op->has(Fact::Gathers);
  return is_part && result.size < whole.size && whole.history.distance > 0 &&
         whole.history.distance < std::max(kResolution, kMuchCloser * result.history.distance);
}

bool is_telling(const TensorState& state, double distance, Tolerance tolerance) {
  // Sketches leave the largest masks out, and then so does the distance.
  if (state.size < 2 || state.norm <= 0 || state.norm >= stats::kLargestSketched ||
      state.cancelled > 0) {
    return true;
  }
  const double offset = state.mean / state.typical_number();
  const double spread = std::sqrt(std::max(0.0, 1 - offset * offset));
  return state.min > kMaskedScore && distance <= spread * tolerance.limit_for(state);
}

bool agree_in_detail(const TensorState& a, const TensorState& b, Tolerance tolerance) {
  if (a.fingerprint == b.fingerprint) return true;
  const TensorState& left = a.sketched();
  return is_telling(left, distance(left, b.sketched()).value_or(0), tolerance);
}

}  // namespace simple_trace::diff
