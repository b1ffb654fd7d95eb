#include "diff/causes.h"

#include <algorithm>

#include "diff/history.h"
#include "diff/settings.h"

namespace simple_trace::diff {
namespace {

DiffKind cause_of_input(const TensorState& a, const TensorState& b) {
  using enum TensorState::Source;
  if (a.source == Received || b.source == Received) return DiffKind::Received;
  if (a.is_weight() || b.is_weight()) return DiffKind::Weights;
  if (a.source == Computed && b.source == Computed) return DiffKind::OtherTensor;
  return a.trainable || b.trainable ? DiffKind::Weights : DiffKind::Data;
}

void blame_input(const TensorState& a, const TensorState& b, Difference& difference) {
  difference.kind = cause_of_input(a, b);
  if (difference.kind == DiffKind::OtherTensor) difference.makers = {a.producer, b.producer};
}

// Blames the calls that only one run made on the way to these inputs. False if there are none.
bool blame_changes(const TensorState& a, const TensorState& b, Tolerance tolerance,
                   Difference& difference) {
  const auto* in_a = history_of(a).change.get();
  const auto* in_b = history_of(b).change.get();
  // If one run only added a view or a cast and the other made a real change, blame the real change.
  if (in_a != nullptr && in_b != nullptr && in_a->is_view_or_cast != in_b->is_view_or_cast)
    (in_a->is_view_or_cast ? in_a : in_b) = nullptr;
  if (in_a == nullptr && in_b == nullptr) return false;
  const TensorState& before_a = in_a != nullptr && in_a->before ? *in_a->before : a;
  const TensorState& before_b = in_b != nullptr && in_b->before ? *in_b->before : b;
  const bool is_view_or_cast = (in_a != nullptr ? in_a : in_b)->is_view_or_cast;
  const bool is_same_op = in_a != nullptr && in_b != nullptr && in_a->name == in_b->name;
  const bool differed_before = (is_view_or_cast || is_same_op) && before_a.size == before_b.size &&
                               tolerance.compare(before_a, before_b) == Similarity::Different;
  if (differed_before) blame_input(before_a, before_b, difference);
  if (differed_before && difference.kind != DiffKind::OtherTensor) return true;
  if (in_a != nullptr) difference.a = in_a->call;
  if (in_b != nullptr) difference.b = in_b->call;
  if (differed_before && is_same_op) {
    difference.input.reset();
    return true;
  }
  difference.makers.reset();
  difference.only_a = in_a != nullptr;
  difference.only_b = in_b != nullptr;
  const bool one_sided = difference.only_a != difference.only_b;
  difference.kind = one_sided && (in_a != nullptr ? in_a : in_b)->in_place ? DiffKind::Overwritten
                                                                           : DiffKind::OtherOp;
  return true;
}

// Whether it is in part unwritten, or differs because it was computed from such a tensor.
bool may_hold_garbage(const TensorState& state) {
  return state.uninitialised ||
         std::ranges::any_of(history_of(state).divergences, [](const auto& divergence) {
           return divergence->root->difference.kind == DiffKind::Uninitialised;
         });
}

// Otherwise each change would keep all the earlier ones alive.
StatePtr without_history(const StatePtr& state) {
  StatePtr copy = state ? std::make_shared<TensorState>(*state) : nullptr;
  if (copy) copy->history = {}, copy->whole = nullptr;
  return copy;
}

Difference find_kind(const Node& a, const Node& b, Tolerance tolerance) {
  Difference difference{.a = a.id, .b = b.id};
  const bool same_op = a.name == b.name;
  const bool same_call = same_op && a.arguments == b.arguments;
  const size_t inputs = std::min(a.inputs.size(), b.inputs.size());
  Similarity worst = Similarity::Equal;
  bool uninitialised = std::ranges::any_of(
      a.results, [](const Node::Result& result) { return result.state->uninitialised; });
  for (size_t i = 0; i < inputs; ++i) {
    const TensorState& left = *a.inputs[i];
    const TensorState& right = *b.inputs[i];
    const Similarity similarity = tolerance.compare(left, right);
    worst = std::max(worst, similarity);
    const bool is_garbage = may_hold_garbage(left) || may_hold_garbage(right);
    uninitialised |= is_garbage;
    if (similarity <= Similarity::Close || !same_op || a.inputs.size() != b.inputs.size()) continue;
    // Other arguments are a surer cause than an input that could not be compared.
    if (similarity == Similarity::Unknown && !same_call) continue;
    difference.input = i;
    difference.equal_inputs = false;
    const bool differs = similarity == Similarity::Different && !is_garbage;
    if (!blame_changes(left, right, tolerance, difference)) {
      if (!differs) continue;
      blame_input(left, right, difference);
      // An op that only one run has may happen to give what another op gives in both.
      if (difference.kind == DiffKind::OtherTensor &&
          left.stored().is_matched != right.stored().is_matched) {
        const bool in_a = left.stored().is_matched;
        (in_a ? difference.a : difference.b) = (in_a ? left : right).producer.id;
      }
    }
    difference.permuted = differs && are_permuted(left, right);
    if (differs) name_parameter(left, right, difference);
    return difference;
  }
  difference.input.reset();
  difference.equal_inputs =
      worst == Similarity::Unknown ? std::nullopt : std::optional(worst <= Similarity::Close);
  if (!same_op) {
    difference.kind = DiffKind::OtherOp;
    // The ops that lead up to it may be replaced as well.
    if (inputs > 0 && worst == Similarity::Different)
      blame_changes(*a.inputs[0], *b.inputs[0], tolerance, difference);
    difference.only_a |= difference.kind == DiffKind::OtherOp;
    difference.only_b |= difference.kind == DiffKind::OtherOp;
  } else if (!same_call) {
    difference.kind = DiffKind::Argument;
  } else if (uninitialised) {
    difference.kind = DiffKind::Uninitialised;
  } else if (a.draws_random_numbers) {
    difference.kind = DiffKind::Random;
  } else if (a.op->is(Op::kBringsData) || (a.is_view() && inputs > 0 && !a.inputs[0]->known)) {
    // A view computes nothing, so the difference must already have been in its base.
    difference.kind = cause_of_input(*a.results[0].state, *b.results[0].state);
    if (inputs > 0 && a.inputs[0]->trainable) difference.kind = DiffKind::Weights;
    if (inputs > 0) name_parameter(*a.inputs[0], *b.inputs[0], difference);
    difference.equal_inputs = false;
  } else {
    difference.kind = worst == Similarity::Equal   ? DiffKind::SameCall
                      : worst == Similarity::Close ? DiffKind::Amplified
                                                   : DiffKind::Unknown;
  }
  return difference;
}

}  // namespace

void name_parameter(const TensorState& a, const TensorState& b, Difference& difference) {
  const TensorState& named = a.parameter.empty() ? b : a;
  if (!named.parameter.empty())
    difference.parameter = {named.parameter, named.role, {a.producer, b.producer}};
}

Difference find_cause(const Node& a, const Node& b, Tolerance tolerance) {
  Difference difference = find_kind(a, b, tolerance);
  for (size_t side = 0; side < 2 && difference.kind == DiffKind::OtherOp; ++side) {
    if (const auto settings = settings_up_to(side == 0 ? a : b))
      difference.settings[side] = *settings;
  }
  return difference;
}

std::shared_ptr<const Change> change_by(const Node& node, const Node::Result& result,
                                        Tolerance tolerance) {
  const TensorState& state = *result.state;
  const auto same_size =
      std::ranges::find(node.inputs, state.size, [](const StatePtr& input) { return input->size; });
  StatePtr given = same_size != node.inputs.end() ? *same_size
                   : node.inputs.empty()          ? nullptr
                                                  : node.inputs[0];
  const bool in_place = result.in_place || result.replaced;
  if (result.replaced && !result.part) given = result.replaced;
  std::shared_ptr<const Change> earlier = given ? history_of(*given).change : nullptr;
  // Another operand may have left the shared values sooner, as a branch does that is added back.
  for (const StatePtr& input : node.inputs) {
    const auto& other = history_of(*input).change;
    if (!earlier && other && !other->is_view_or_cast && other->stored_before &&
        other->stored_before->floating) {
      earlier = other;
      given = input;
    }
  }
  const StatePtr before = earlier && earlier->before ? earlier->before : given;
  const bool to_part = result.part && !result.in_place;
  if (before && !to_part && !node.is_view() && tolerance.accepts(*before, state)) return nullptr;
  if (given && !to_part && given->fingerprint == state.fingerprint) return earlier;
  const bool rounds = before && distance(before->sketched(), state) > 0;
  const bool is_view_or_cast = node.is_view() || (node.op->has(Fact::Casts) && !rounds);
  if (earlier && (is_view_or_cast || !earlier->is_view_or_cast)) return earlier;
  const StatePtr start = result.part             ? result.replaced
                         : given && given->whole ? given->whole
                                                 : given;
  return std::make_shared<Change>(
      Change{node.id, node.name, in_place, is_view_or_cast, without_history(before),
             earlier ? earlier->stored_before : without_history(start)});
}

}  // namespace simple_trace::diff
