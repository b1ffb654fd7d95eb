#include "diff/difference_tracker.h"

#include <algorithm>

#include "diff/causes.h"
#include "diff/settings.h"

namespace simple_trace::diff {
namespace {

constexpr size_t kMaxDivergences = 8;
constexpr double kRiseFactor = 1.25;
constexpr size_t kMaxRises = 200;

void keep_earliest(std::optional<Difference>& kept, const Difference& difference) {
  if (!kept || difference.serial < kept->serial) kept = difference;
}

void inherit_divergences(History& history, const History& from) {
  for (const auto& divergence : from.divergences) {
    if (history.divergences.size() < kMaxDivergences &&
        std::ranges::count(history.divergences, divergence) == 0)
      history.divergences.push_back(divergence);
  }
}

// A view that differs has a divergence of its own, beside that of its storage.
void inherit_divergences(History& history, const TensorState& input) {
  inherit_divergences(history, input.history);
  if (input.whole) inherit_divergences(history, input.whole->history);
}

void consume(const TensorState& state) {
  for (const auto& divergence : state.history.divergences) divergence->consume();
  if (state.whole) consume(*state.whole);
}

// After a write to a part of a storage, the whole has the history of both.
void finish_write(const Node::Result& result) {
  if (result.overwritten) {
    for (const auto& divergence : result.overwritten->history.divergences) divergence->consume();
  }
  if (!result.contents) {
    if (result.replaced) consume(*result.replaced);
    return;
  }
  History& history = result.contents->history;
  if (result.replaced) {
    history = {result.replaced->history.divergences, result.replaced->history.change};
    // What an earlier write left in this very part is gone.
    std::erase_if(history.divergences, [&](const auto& divergence) {
      const bool is_gone = std::ranges::count(divergence->regions, result.region) > 0;
      if (is_gone) divergence->consume();
      return is_gone;
    });
  }
  if (result.state->history.status != History::Status::Agrees)
    inherit_divergences(history, result.state->history);
  if (!history.change) history.change = result.state->history.change;
}

// Whether the results are NaN or Inf for another reason than a mask. Two different values can both
// overflow to Inf, so equal Infs prove nothing.
bool loses_values(const Node& node) {
  const auto is_mask = [](const StatePtr& input) {
    return input->has_inf && history_of(*input).divergences.empty();
  };
  return std::ranges::any_of(node.results, [&](const Node::Result& result) {
    return result.state->has_nan || (result.state->has_inf && !node.op->has(Fact::Masks) &&
                                     std::ranges::none_of(node.inputs, is_mask));
  });
}

// Whether the node's first result is a view of a storage that holds a real difference.
bool shows_a_difference(const Node& node) {
  const StatePtr& whole = node.results[0].state->whole;
  return whole && std::ranges::any_of(whole->history.divergences, [](const auto& divergence) {
           return divergence->root->difference.kind != DiffKind::Uninitialised;
         });
}

bool write_to_other_parts(const Node& a, const Node& b) {
  if (a.results.size() != 1 || b.results.size() != 1) return false;
  const Node::Result& left = a.results[0];
  const Node::Result& right = b.results[0];
  return left.order != right.order && left.order != 0 && right.order != 0 &&
         left.contents->size == right.contents->size;
}

void pass_divergences_on(const Node& node) {
  for (const Node::Result& result : node.results) {
    for (const StatePtr& input : node.inputs) {
      inherit_divergences(result.state->history, *input);
      if (node.is_view()) result.state->history.change = history_of(*input).change;
    }
    if (!result.in_place || result.contents) finish_write(result);
  }
}

void consume_divergences(const Node& node, bool agrees) {
  const bool hides_differences = agrees && loses_values(node);
  for (const StatePtr& input : node.inputs) {
    consume(*input);
    const History& history = history_of(*input);
    if (!hides_differences || history.status == History::Status::Agrees) continue;
    for (const auto& divergence : history.divergences) divergence->make_final();
  }
  for (const Node::Result& result : node.results) finish_write(result);
}

// A parameter's first use shows its name, which it did not have when it was initialised or loaded.
void name_parameter_of_root(const Node& a, const Node& b) {
  for (size_t i = 0; i < std::min(a.inputs.size(), b.inputs.size()); ++i) {
    for (const auto& divergence : history_of(*a.inputs[i]).divergences) {
      Difference& difference = divergence->root->difference;
      if (divergence->is_first && !difference.parameter)
        name_parameter(*a.inputs[i], *b.inputs[i], difference);
    }
  }
}

// A fused op may have been paired with the first of several ops that do its work in the other run.
void extend_settings(size_t side, const Node& node, const SettingList& settings) {
  for (const StatePtr& input : node.inputs) {
    for (const auto& divergence : history_of(*input).divergences) {
      Difference& difference = divergence->root->difference;
      if (divergence->is_first && difference.only_a && difference.only_b)
        add_new(difference.settings[side], settings);
    }
  }
}

std::shared_ptr<RootCause> inherited_root(const Node& a, const Node& b, Tolerance tolerance) {
  std::shared_ptr<RootCause> best;
  const auto consider = [&](const TensorState& input) {
    for (const auto& divergence : history_of(input).divergences) {
      std::shared_ptr<RootCause> other = divergence->root;
      if (!best || other->rank() < best->rank()) std::swap(best, other);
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

}  // namespace

void DifferenceTracker::settle(const RootCause& root) {
  if (root.difference.kind == DiffKind::Uninitialised) return;
  if (root.open_strong > 0) {
    keep_earliest(outcomes_.lasting, root.difference);
  } else if (root.open_weak > 0) {
    keep_earliest(outcomes_.doubtful, root.difference);
  } else if (root.unproved) {
    keep_earliest(outcomes_.unproved, root.difference);
    ++outcomes_.unproved_count;
  } else if (!root.is_superseded) {
    keep_earliest(outcomes_.healed, root.difference);
    ++outcomes_.healed_count;
  }
}

Outcomes DifferenceTracker::finish() {
  if (std::optional<Difference> last = final_state_.finish(goes_on_, comparison_)) {
    last->serial = comparison_.pairs + 1;
    keep_earliest(outcomes_.doubtful, *last);
  }
  for (const auto& root : std::exchange(unsettled_, {})) settle(*root);
  return outcomes_;
}

std::shared_ptr<RootCause> DifferenceTracker::add_root(const Difference& difference) {
  // A root cause that no divergence refers to cannot change any more. Settling it early only saves
  // memory.
  if (unsettled_.size() >= settle_at_) {
    const auto unreachable =
        std::ranges::partition(unsettled_, [](const auto& root) { return root.use_count() > 1; });
    for (const auto& root : unreachable) settle(*root);
    unsettled_.erase(unreachable.begin(), unreachable.end());
    settle_at_ = 2 * unsettled_.size() + 64;
  }
  return unsettled_.emplace_back(std::make_shared<RootCause>(RootCause{difference}));
}

void DifferenceTracker::add_unpaired(size_t side, const Node& node) {
  comparison_.omit(Omission::NoCounterpart);
  final_state_.add(side, node, /*is_paired=*/false);
  if (!node.has_exact_match && !node.is_view() && !node.reads && node.site->line != 0 &&
      paired_sources_.contains(node.source())) {
    goes_on_[side] = true;
  }
  const auto settings = node.has_exact_match ? nullptr : settings_up_to(node);
  if (settings) extend_settings(side, node, *settings);
  for (const Node::Result& result : node.results) {
    History history{.settings = settings};
    for (const StatePtr& input : node.inputs) {
      inherit_divergences(history, *input);
      result.state->uninitialised |= input->uninitialised && !node.is_view();
    }
    const bool from_outside =
        result.state->source != TensorState::Source::Computed && !node.is_view();
    if (!node.has_exact_match && !from_outside)
      history.change = change_by(node, result, tolerance_);
    result.state->history = std::move(history);
    if (result.contents || !result.in_place) finish_write(result);
  }
}

std::vector<Similarity> DifferenceTracker::compare_results(const Node& a, const Node& b) const {
  if (a.name != b.name && share_a_result(a, b, tolerance_)) return {};
  // Different ops have different extra results.
  const size_t count =
      std::min({a.results.size(), b.results.size(), a.name == b.name ? SIZE_MAX : 1});
  std::vector<Similarity> results(count);
  for (size_t i = 0; i < count; ++i)
    results[i] = tolerance_.compare(*a.results[i].state, *b.results[i].state);
  // One element of a tensor need not be within the tolerance that the tensor is within.
  const bool only_picks = (a.is_view() || a.reads) && a.name == b.name &&
                          a.arguments == b.arguments && !a.inputs.empty() && !b.inputs.empty() &&
                          a.results.size() == b.results.size() &&
                          (count == 0 || a.results[0].state->size == b.results[0].state->size) &&
                          tolerance_.compare(*a.inputs[0], *b.inputs[0]) == Similarity::Close;
  if (only_picks) results.clear();
  return results;
}

void DifferenceTracker::link(const Node& a, const Node& b) {
  paired_sources_.insert(a.source());
  if (b.source() != a.source()) paired_sources_.insert(b.source());
  final_state_.add(0, a, /*is_paired=*/true);
  final_state_.add(1, b, /*is_paired=*/true);
  if (!a.reads) goes_on_ = {};
  for (size_t i = 0; i < std::min(a.results.size(), b.results.size()); ++i)
    a.results[i].state->history.pair = b.results[i].state->history.pair = ++linked_;
  // No pair has made the tensors that came from outside, such as weights.
  for (size_t i = 0; i < std::min(a.inputs.size(), b.inputs.size()); ++i) {
    TensorState& left = a.inputs[i]->stored();
    TensorState& right = b.inputs[i]->stored();
    if (left.history.pair == 0 && right.history.pair == 0 && left.fingerprint == right.fingerprint)
      left.history.pair = right.history.pair = ++linked_;
  }
}

void DifferenceTracker::note_omission(const Node& a, const Node& b, Similarity worst) {
  if (a.results.empty() || b.results.empty()) return;
  const TensorState& left = *a.results[0].state;
  const TensorState& right = *b.results[0].state;
  if (left.only_nan && right.only_nan) {
    comparison_.omit(Omission::Nan);
    if (a.reads) comparison_.cast_doubt(kEndsInNan);
  } else if (a.is_view()) {
    return;  // it has no values of its own
  } else if (worst == Similarity::Unknown || !left.known || !right.known ||
             (comparison_.evidence < Evidence::Summaries && !a.reads)) {
    comparison_.omit(Omission::NoValues);
    if (a.reads && worst == Similarity::Unknown && !(left.known && right.known))
      comparison_.cast_doubt(
          "the program read values that could not be compared: compute with the whole result "
          "before tracing ends");
  } else if (worst == Similarity::Different && (left.uninitialised || right.uninitialised)) {
    comparison_.omit(Omission::Uninitialised);
  } else {
    comparison_.has_compared_values = true;
  }
}

void DifferenceTracker::add_pair(const Node& a, const Node& b) {
  ++comparison_.pairs;
  const bool identical = a.values == b.values;
  std::vector<Similarity> results = identical ? std::vector<Similarity>() : compare_results(a, b);
  if (write_to_other_parts(a, b)) results.assign(1, Similarity::Different);
  const Similarity worst = results.empty() ? Similarity::Equal : std::ranges::max(results);
  const bool same_call = a.name == b.name && (a.shapes == b.shapes || a.site == b.site);
  comparison_.alike += worst <= Similarity::Close || same_call ? 1 : 0;
  if (!identical) note_distance(a, b);

  note_omission(a, b, worst);
  name_parameter_of_root(a, b);
  // Taking a view of values that differ does not use them, and makes no new values that differ.
  const bool passes_on =
      worst == Similarity::Unknown ||
      (worst == Similarity::Different && a.is_view() && b.is_view() && shows_a_difference(a));
  if (worst == Similarity::Different && !passes_on) add_differing(a, b, results);
  link(a, b);
  for (const Node* node : {&a, &b}) {
    if (passes_on) {
      pass_divergences_on(*node);
    } else {
      consume_divergences(*node, /*agrees=*/worst <= Similarity::Close);
    }
  }
}

void DifferenceTracker::add_differing(const Node& a, const Node& b,
                                      const std::vector<Similarity>& results) {
  const size_t first = std::ranges::find(results, Similarity::Different) - results.begin();
  const TensorState& left = *a.results[first].state;
  std::shared_ptr<RootCause> root = inherited_root(a, b, tolerance_);
  // Garbage in one input does not excuse another op, another argument or another input.
  std::optional<Difference> cause;
  if (!root || root->difference.kind == DiffKind::Uninitialised)
    cause = find_cause(a, b, tolerance_);
  const bool is_new = cause && (!root || cause->kind != DiffKind::Uninitialised);
  if (is_new) {
    Difference& difference = *cause;
    difference.distance = distance(left, *b.results[first].state);
    if (write_to_other_parts(a, b) && tolerance_.accepts(left, *b.results[0].state))
      difference = {DiffKind::OtherPlace, a.id, b.id};
    difference.minor = difference.kind == DiffKind::Amplified && left.size == 1;
    difference.serial = comparison_.pairs;
    difference.pair = a.producer();
    difference.work = a.work();
    difference.items = {a.item, b.item};
    difference.other_size = left.size != b.results[first].state->size;
    if (!difference.input) difference.permuted |= are_permuted(left, *b.results[first].state);
    root = add_root(difference);
  }
  // A real difference may hide behind that one.
  if (a.reads && !left.uninitialised && root->difference.kind == DiffKind::Uninitialised)
    comparison_.cast_doubt(
        "the program read values that differ, and that come from a tensor which was in part "
        "unwritten: fill that part with zeros in both runs");
  const bool is_strong = !root->difference.minor || left.size > 1;
  const bool carried = !is_new || a.reads || b.reads || root->difference.input;
  // An op's results share one divergence, because its extra results are often only kept for
  // backward and never read. A result written in place is the program's, so it gets its own.
  std::shared_ptr<Divergence> shared;
  for (size_t i = 0; i < results.size(); ++i) {
    if (a.results[i].in_place || results[i] != Similarity::Different || shared) continue;
    shared = std::make_shared<Divergence>(root, is_strong && carried);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto divergence = a.results[i].in_place ? nullptr : shared;
    if (a.results[i].in_place && results[i] == Similarity::Different)
      divergence = std::make_shared<Divergence>(root, is_strong);
    if (!divergence) continue;
    divergence->is_first = is_new;
    if (a.results[i].contents) divergence->regions = {a.results[i].region, b.results[i].region};
    using enum History::Status;
    a.results[i].state->history = b.results[i].state->history = {
        .divergences = {divergence}, .status = results[i] > Similarity::Close ? Differs : Agrees};
  }
}

void DifferenceTracker::note_distance(const Node& a, const Node& b) {
  if (a.results.empty() || b.results.empty() || a.name != b.name || a.is_view()) return;
  const TensorState& left = *a.results[0].state;
  if (!left.floating || left.size < 2 || left.uninitialised || left.cancelled > 0) return;
  const double apart = distance(left, *b.results[0].state).value_or(0);
  std::vector<Rise>& growth = comparison_.growth;
  if (apart > (growth.empty() ? 0 : kRiseFactor * growth.back().distance) &&
      growth.size() < kMaxRises)
    growth.push_back({a.producer(), apart});
}

}  // namespace simple_trace::diff
