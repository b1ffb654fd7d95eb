#pragma once

#include "diff/divergence.h"

// Hands what is known of a call's inputs on to its results.
namespace simple_trace::diff {

// The value's own history or, for a view that has none, that of its storage.
const History& history_of(const TensorState& state);

// A view that differs has a divergence of its own, beside those of its storage.
template <class Visit>
void for_each_divergence(const TensorState& state, const Visit& visit) {
  for (const auto& divergence : state.history.divergences) visit(divergence);
  if (state.whole) for_each_divergence(*state.whole, visit);
}

// For the history of one of the node's results, whose values have not been compared in detail.
void inherit_divergences(History& history, const Node& node, const TensorState& input);
void close_divergences(const TensorState& state);
// Gives the value this history, and also its storage if it is a view of all of that.
void replace_history(TensorState& state, const History& history);

enum class Agreement : uint8_t {
  Coarse,   // see is_telling()
  Diluted,  // the causes that it excuses remain suspects
  Close,
};

// One of these three applies to a paired node. This is for one whose results say nothing about its
// inputs, so that a later one must decide.
void pass_divergences_on(const Node& node);
// For one whose result agrees.
void excuse_inputs(const Node& node, Agreement agreement);
// For one whose result differs. It takes the place of those inputs that it could have excused.
void replace_inputs(const Node& node);

// The likeliest cause among those of the inputs that differ, or null.
std::shared_ptr<RootCause> inherited_root(const Node& a, const Node& b, Tolerance tolerance);
// That of a difference which sank below the tolerance, or hid behind an offset, or null.
std::shared_ptr<RootCause> suspect_of(const Node& a, const Node& b);
void pass_suspects_on(const Node& node);

// Call it once the result has its history. It accounts for what the result was written over.
void finish_write(const Node::Result& result);

}  // namespace simple_trace::diff
