#include "diff/difference_tracker.h"

#include <algorithm>
#include <cfloat>

#include "diff/causes.h"
#include "diff/excuses.h"
#include "diff/history.h"
#include "diff/settings.h"

namespace simple_trace::diff {
namespace {

// A successor that is further apart than this share of the tolerance has only diluted a difference.
constexpr double kDiluted = 0.05;
constexpr double kRiseFactor = 1.25;
constexpr size_t kMaxRises = 200;
constexpr size_t kMaxLoading = 20'000;

void keep_likeliest(std::optional<Difference>& kept, const Difference& difference) {
  if (!kept || difference.rank() < kept->rank()) kept = difference;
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
  const Node::Part* left = a.results[0].part.get();
  const Node::Part* right = b.results[0].part.get();
  return left != nullptr && right != nullptr && left->order != right->order && left->order != 0 &&
         right->order != 0 && left->contents->size == right->contents->size;
}

// A cache that is reordered once more holds no difference but those that have been followed.
bool copies_what_is_closed(const Node& node) {
  if (!node.op->has(Fact::Gathers, Fact::Clones) || node.inputs.empty() ||
      node.inputs[0]->size != node.results[0].state->size) {
    return false;
  }
  return std::ranges::all_of(node.inputs, [](const StatePtr& input) {
    return std::ranges::all_of(history_of(*input).divergences, &Divergence::is_closed);
  });
}

bool may_be_loading(const Node& node) {
  return node.site->file != node.site->caller_file && !node.results[0].state->stems_from_module;
}

// A weight's first values count only if it is used or kept, since a checkpoint may replace it.
bool initialises(const Node& node) {
  const Node::Result& result = node.results[0];
  return result.state->trainable && !result.state->stems_from_module && node.inputs.size() <= 1;
}

// Loading and initialising are judged by the weights that they leave.
void forget_how_it_was_made(TensorState& weight) {
  if (weight.stored().stems_from_module) return;
  close_divergences(weight);
  weight.history = weight.stored().history = {};
}

// For two values that differ: whether no pair of calls has shown that, or could have.
bool differ_unnoticed(const TensorState& a, const TensorState& b) {
  const auto is_unpaired = [](const TensorState& state) {
    return history_of(state).change || state.source == TensorState::Source::Outside ||
           state.is_weight();
  };
  return history_of(a).divergences.empty() && history_of(b).divergences.empty() &&
         (is_unpaired(a) || is_unpaired(b));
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

}  // namespace

void DifferenceTracker::settle(const RootCause& root) {
  const Difference& difference = root.difference;
  if (difference.kind == DiffKind::Uninitialised || (root.may_be_loading && root.precedes_weights))
    return;
  if (root.open_strong + root.open_weak > 0) {
    keep_likeliest(root.open_strong > 0 ? comparison_.first : doubtful_, difference);
  } else if (!root.is_superseded) {
    keep_likeliest(comparison_.first_healed, difference);
    ++comparison_.healed;
  }
}

void DifferenceTracker::finish() {
  if (std::optional<Difference> last = final_state_.finish(goes_on_, comparison_)) {
    last->serial = comparison_.pairs + 1;
    keep_likeliest(doubtful_, *last);
  }
  for (const auto& root : std::exchange(unsettled_, {})) settle(*root);
  if (!comparison_.first) comparison_.first = doubtful_;
  comparison_.other_weights = named_weights_.first_difference;
}

std::shared_ptr<RootCause> DifferenceTracker::add_root(Difference difference, const Node& a,
                                                       const Node& b) {
  difference.serial = comparison_.pairs;
  difference.pair = a.producer();
  difference.work = a.work();
  difference.items = {a.item, b.item};
  difference.borderline =
      difference.distance > tolerance_.rtol && difference.distance < 2 * tolerance_.rtol;
  // A root cause that no divergence refers to cannot change any more. Settling it early only saves
  // memory.
  if (unsettled_.size() >= settle_at_) {
    const auto unreachable =
        std::ranges::partition(unsettled_, [](const auto& root) { return root.use_count() > 1; });
    for (const auto& root : unreachable) settle(*root);
    unsettled_.erase(unreachable.begin(), unreachable.end());
    settle_at_ = 2 * unsettled_.size() + 64;
  }
  auto root = std::make_shared<RootCause>(RootCause{std::move(difference)});
  root->may_be_loading = may_be_loading(a) && loading_.size() < kMaxLoading;
  if (root->may_be_loading) loading_.push_back(root);
  return unsettled_.emplace_back(std::move(root));
}

void DifferenceTracker::add_unpaired(size_t side, const Node& node) {
  comparison_.omit(Omission::NoCounterpart);
  final_state_.add(side, node, /*is_paired=*/false);
  named_weights_.add(side, node);
  if (!node.has_exact_match && !node.is_view() && !node.reads && node.site->line != 0 &&
      paired_sources_.contains(node.source())) {
    goes_on_[side] = true;
  }
  const auto settings = node.has_exact_match ? nullptr : settings_up_to(node);
  if (settings) extend_settings(side, node, *settings);
  bool has_met = false;
  for (const Node::Result& result : node.results) {
    TensorState& state = *result.state;
    for (const StatePtr& input : node.inputs)
      state.uninitialised |= input->uninitialised && !node.is_view();
    state.is_matched |= !node.is_view() && agreed_.contains(state);
    has_met |= state.is_matched;
    // Whatever it writes, it has changed the tensor that it overwrites.
    if (state.is_matched && (result.in_place || !result.replaced)) continue;
    state.history.settings = settings;
    for (const StatePtr& input : node.inputs) inherit_divergences(state.history, node, *input);
    const bool from_outside = state.source != TensorState::Source::Computed && !node.is_view();
    if (!node.has_exact_match && !from_outside)
      state.history.change = change_by(node, result, tolerance_);
  }
  if (has_met) {
    comparison_.have_met = true;
    excuse_inputs(node, Agreement::Close);
    // A fused layer is not to blame once a part of its result has met the other run.
    if (node.is_view()) node.results[0].state->stored().history.change = nullptr;
  }
  pass_suspects_on(node);
  std::ranges::for_each(node.results, finish_write);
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
  named_weights_.add(0, a);
  named_weights_.add(1, b);
  if (!a.reads) goes_on_ = {};
  for (size_t i = 0; i < std::min(a.results.size(), b.results.size()); ++i)
    a.results[i].state->history.pair = b.results[i].state->history.pair = ++linked_;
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
  if (!identical) {
    note_distance(a, b);
    allow_for_other_types(a, b, comparison_.rounding_of_types);
    allow_for_other_shapes(a, b, comparison_.rounding_of_shapes);
  }

  note_omission(a, b, worst);
  compare_inputs(a, b, /*results_agree=*/worst <= Similarity::Close);
  // Taking a view of values that differ does not use them, and makes no new values that differ.
  const bool differs =
      worst == Similarity::Different && !(a.is_view() && b.is_view() && shows_a_difference(a));
  if (differs) {
    add_differing(a, b, results);
  } else if (worst <= Similarity::Close) {
    add_agreeing(a, b);
  } else {
    for (const Node* node : {&a, &b}) pass_divergences_on(*node);
  }
  if (a.reads && worst != Similarity::Unknown) comparison_.note_final_result(differs);
  link(a, b);
  for (const Node* node : {&a, &b}) {
    if (!identical || a.is_view()) pass_suspects_on(*node);
    std::ranges::for_each(node->results, finish_write);
  }
}

void DifferenceTracker::note_weights(TensorState& a, TensorState& b) {
  const Symbol name = a.is_weight() ? a.parameter : b.is_weight() ? b.parameter : Symbol();
  if (name.empty() || !used_parameters_.insert(name.id()).second) return;
  forget_how_it_was_made(a);
  forget_how_it_was_made(b);
  for (const auto& root : std::exchange(loading_, {})) root->precedes_weights = true;
}

// Inputs that were not made by one pair are compared here, where they are put to the same use.
void DifferenceTracker::compare_inputs(const Node& a, const Node& b, bool results_agree) {
  if (a.name != b.name || a.inputs.size() != b.inputs.size() || a.is_view() || a.results.empty())
    return;
  for (size_t i = 0; i < a.inputs.size(); ++i) {
    TensorState& left = *a.inputs[i];
    TensorState& right = *b.inputs[i];
    note_weights(left, right);
    const bool are_paired = left.history.pair != 0 && left.history.pair == right.history.pair;
    if (are_paired || left.size != right.size || !left.floating) continue;
    const Similarity similarity = tolerance_.compare(left, right);
    History history{.suspect = left.stored().history.suspect, .pair = ++linked_};
    if (similarity <= Similarity::Close && left.size > 1 &&
        agree_in_detail(left, right, tolerance_)) {
      close_divergences(left);
      close_divergences(right);
    } else if (similarity == Similarity::Different && results_agree &&
               differ_unnoticed(left, right)) {
      Difference difference = find_cause(a, b, tolerance_);
      difference.distance = distance(left.sketched(), right.sketched());
      const auto divergence = std::make_shared<Divergence>(add_root(difference, a, b), true);
      // Data and weights outlive the run, although only a part of them may be used.
      divergence->is_firm =
          !difference.permuted && left.stems_from_module && !divergence->root->may_be_rounding();
      history.divergences = {divergence};
    } else {
      continue;
    }
    replace_history(left, history);
    replace_history(right, history);
  }
}

void DifferenceTracker::add_agreeing(const Node& a, const Node& b) {
  if (a.results.empty() || b.results.empty()) return;
  const TensorState& left = *a.results[0].state;
  const TensorState& right = *b.results[0].state;
  if (a.name == b.name) {
    agreed_.add(left);
    agreed_.add(right);
  }
  // Another eps may show only several ops later.
  if (a.name == b.name && a.values != b.values && have_other_constants(a, b)) {
    const auto root = add_root({.kind = DiffKind::Argument, .a = a.id, .b = b.id}, a, b);
    a.results[0].state->history.suspect = b.results[0].state->history.suspect = root;
  }
  comparison_.have_met |= left.floating && left.size > 1 && left.known && !a.inputs.empty();
  const auto is_affected = [](const StatePtr& input) {
    return !history_of(*input).divergences.empty();
  };
  if (std::ranges::none_of(a.inputs, is_affected) && std::ranges::none_of(b.inputs, is_affected))
    return;
  const auto apart = static_cast<float>(distance(left, right).value_or(0));
  a.results[0].state->history.distance = b.results[0].state->history.distance = apart;
  const Agreement agreement = !agree_in_detail(left, right, tolerance_) ? Agreement::Coarse
                              : apart > kDiluted * tolerance_.rtol      ? Agreement::Diluted
                                                                        : Agreement::Close;
  for (const Node* node : {&a, &b}) excuse_inputs(*node, agreement);
}

void DifferenceTracker::add_differing(const Node& a, const Node& b,
                                      const std::vector<Similarity>& results) {
  const size_t first = std::ranges::find(results, Similarity::Different) - results.begin();
  const TensorState& left = *a.results[first].state;
  const TensorState& right = *b.results[first].state;
  std::shared_ptr<RootCause> root = inherited_root(a, b, tolerance_);
  // Garbage in one input does not excuse another op, another argument or another input.
  std::optional<Difference> cause;
  if (!root || root->difference.kind == DiffKind::Uninitialised)
    cause = find_cause(a, b, tolerance_);
  if (cause && cause->kind == DiffKind::Amplified) root = suspect_of(a, b);
  const bool is_new =
      cause &&
      (!root || (cause->kind != DiffKind::Uninitialised && cause->kind != DiffKind::Amplified));
  const bool is_permuted = are_permuted(left, right);
  const std::optional<double> apart = distance(left, right);
  if (is_new) {
    Difference& difference = *cause;
    difference.distance = apart;
    if (write_to_other_parts(a, b) && tolerance_.accepts(left, right))
      difference = {DiffKind::OtherPlace, a.id, b.id};
    difference.minor = difference.kind == DiffKind::Amplified && left.size == 1;
    difference.other_size = left.size != right.size;
    if (!difference.input) difference.permuted |= is_permuted;
    root = add_root(difference, a, b);
  }
  // A real difference may hide behind that one.
  if (a.reads && !left.uninitialised && root->difference.kind == DiffKind::Uninitialised)
    comparison_.cast_doubt(
        "the program read values that differ, and that come from a tensor which was in part "
        "unwritten: fill that part with zeros in both runs");
  root->may_be_loading &= may_be_loading(a);
  const bool is_settled = !is_new && copies_what_is_closed(a);
  if (results[0] <= Similarity::Close) {
    add_agreeing(a, b);  // as when only the indices of the largest values differ
  } else {
    for (const Node* node : {&a, &b}) replace_inputs(*node);
  }
  const bool is_strong = !root->difference.minor || left.size > 1;
  // Rounding can break a tie in another way, and what follows from that is a real difference.
  root->is_beyond_rounding |= left.counts || apart > kMostRounding * tolerance_.limit_for(left);
  // A sketch can miss the last bits, and a distance of 0 would count as unknown.
  const float known_distance = apart ? std::max(static_cast<float>(*apart), FLT_MIN) : 0;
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
    if (initialises(a) || is_settled) divergence->close();
    divergence->is_firm =
        a.name == b.name && left.size == right.size && !is_permuted && !root->may_be_rounding();
    divergence->is_same_line = a.line == b.line;
    if (a.results[i].part && b.results[i].part)
      divergence->regions = {a.results[i].part->region, b.results[i].part->region};
    using enum History::Status;
    a.results[i].state->history =
        b.results[i].state->history = {.divergences = {divergence},
                                       .distance = known_distance,
                                       .status = results[i] > Similarity::Close ? Differs : Agrees};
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
