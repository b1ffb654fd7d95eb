#include "diff/history.h"

#include <algorithm>

#include "diff/excuses.h"

namespace simple_trace::diff {
namespace {

constexpr size_t kMaxDivergences = 8;

void inherit_divergence(History& history, const std::shared_ptr<Divergence>& divergence) {
  if (std::ranges::count(history.divergences, divergence) > 0) return;
  if (history.divergences.size() == kMaxDivergences)
    std::erase_if(history.divergences, [](const auto& kept) { return kept->is_closed; });
  // The others stand for it from here on.
  if (history.divergences.size() == kMaxDivergences) return divergence->close();
  history.divergences.push_back(divergence);
}

void pass_on(const std::shared_ptr<Divergence>& divergence, const Node& node, History& result) {
  divergence->is_used |= !node.is_view();
  inherit_divergence(result, divergence);
}

void add_suspect(History& history, const std::shared_ptr<RootCause>& root) {
  if (root && (!history.suspect || root->difference.rank() < history.suspect->difference.rank()))
    history.suspect = root;
}

void overwrite(const std::shared_ptr<Divergence>& divergence) {
  if (!divergence->is_used) divergence->close();
}

}  // namespace

const History& history_of(const TensorState& state) {
  const bool has_own = !state.history.divergences.empty() || state.history.change;
  return (has_own ? state : state.stored()).history;
}

void inherit_divergences(History& history, const Node& node, const TensorState& input) {
  for_each_divergence(input, [&](const auto& divergence) { pass_on(divergence, node, history); });
}

void replace_history(TensorState& state, const History& history) {
  state.history = history;
  if (state.whole && state.whole->size == state.size) state.whole->history = history;
}

void pass_divergences_on(const Node& node) {
  for (const Node::Result& result : node.results) {
    for (const StatePtr& input : node.inputs) {
      inherit_divergences(result.state->history, node, *input);
      if (node.is_view()) result.state->history.change = history_of(*input).change;
    }
  }
}

void pass_suspects_on(const Node& node) {
  for (const Node::Result& result : node.results) {
    for (const StatePtr& input : node.inputs)
      add_suspect(result.state->history, input->stored().history.suspect);
  }
}

void close_divergences(const TensorState& state) {
  for_each_divergence(state, [](const auto& divergence) { divergence->close(); });
}

void excuse_inputs(const Node& node, Agreement agreement) {
  History& result = node.results[0].state->history;
  for (const StatePtr& input : node.inputs) {
    if (history_of(*input).divergences.empty()) continue;
    // An op's results share a divergence, although this one may have agreed all along.
    const bool has_agreed = history_of(*input).status == History::Status::Agrees;
    Proof proof = has_agreed ? Proof::Complete : proof_by(node, *input);
    if (proof == Proof::Complete && agreement == Agreement::Coarse) proof = Proof::Deferred;
    if (proof == Proof::Complete && may_miss_difference(node, *input)) proof = Proof::Partial;
    for_each_divergence(*input, [&](const auto& divergence) {
      const RootCause& root = *divergence->root;
      const bool is_slight = !divergence->is_firm || root.difference.pair.phase == Phase::Optimizer;
      // Squaring doubles a rounding error, and the norm of a single token then reduces to a scalar.
      const bool sums_rounding = proof == Proof::Nothing && is_slight && root.is_rounding() &&
                                 reduces(node, *input) && node.results[0].state->floating;
      if (proof == Proof::Deferred || sums_rounding) {
        pass_on(divergence, node, result);
        result.status = History::Status::Deferred;
      } else if (proof == Proof::Complete || (proof == Proof::Partial && is_slight)) {
        divergence->close();
        if (agreement == Agreement::Diluted && !root.is_rounding() && !root.difference.other_size)
          add_suspect(result, divergence->root);
      } else {
        divergence->use();
      }
    });
  }
}

void replace_inputs(const Node& node) {
  for (const StatePtr& input : node.inputs) {
    if (history_of(*input).divergences.empty()) continue;
    const bool loses_it = proof_by(node, *input) == Proof::Nothing;
    for_each_divergence(*input, [&](const auto& each) { loses_it ? each->use() : each->close(); });
  }
}

std::shared_ptr<RootCause> inherited_root(const Node& a, const Node& b, Tolerance tolerance) {
  std::shared_ptr<RootCause> best;
  const auto consider = [&](const TensorState& input) {
    for (const auto& divergence : history_of(input).divergences) {
      std::shared_ptr<RootCause> other = divergence->root;
      const Producer& start = other->difference.pair;
      const bool is_later_pass = start.step != a.step || start.phase != a.phase;
      other->difference.has_healed |= is_later_pass && other->open_strong + other->open_weak == 0;
      if (!best || other->difference.rank() < best->difference.rank()) std::swap(best, other);
      if (other && other != best) other->is_superseded = true;
    }
  };
  const bool by_position = a.inputs.size() == b.inputs.size();
  for (size_t i = 0; i < std::max(a.inputs.size(), b.inputs.size()); ++i) {
    if (by_position && tolerance.accepts(*a.inputs[i], *b.inputs[i])) continue;
    if (i < a.inputs.size()) consider(*a.inputs[i]);
    if (i < b.inputs.size()) consider(*b.inputs[i]);
  }
  return best;
}

std::shared_ptr<RootCause> suspect_of(const Node& a, const Node& b) {
  History all;
  for (const Node* node : {&a, &b}) {
    for (const StatePtr& input : node->inputs) {
      add_suspect(all, input->stored().history.suspect);
      for_each_divergence(*input, [&](const auto& each) { add_suspect(all, each->root); });
    }
  }
  return all.suspect;
}

void finish_write(const Node::Result& result) {
  if (!result.part) {
    if (result.replaced && !result.in_place) for_each_divergence(*result.replaced, overwrite);
    return;
  }
  if (result.part->overwritten && !result.in_place)
    std::ranges::for_each(result.part->overwritten->history.divergences, overwrite);
  // After a write to a part of a storage, the whole has the history of both.
  History& history = result.contents()->history;
  if (result.replaced) {
    const History& old = result.replaced->history;
    history = {.divergences = old.divergences, .suspect = old.suspect, .change = old.change};
    // What an earlier write left in this very part is gone.
    std::erase_if(history.divergences, [&](const auto& divergence) {
      const bool is_gone = std::ranges::count(divergence->regions, result.part->region) > 0;
      if (is_gone) overwrite(divergence);
      return is_gone;
    });
  }
  const History& part = result.state->history;
  if (part.status != History::Status::Agrees)
    for_each_divergence(*result.state,
                        [&](const auto& each) { inherit_divergence(history, each); });
  add_suspect(history, part.suspect);
  if (!history.change) history.change = part.change;
}

}  // namespace simple_trace::diff
