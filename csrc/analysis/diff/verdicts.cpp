#include "analysis/diff/verdicts.h"

#include <algorithm>

#include "analysis/diff/causes.h"
#include "analysis/diff/similarity.h"

namespace simple_trace::analysis::diff {
namespace {

constexpr size_t kMaxLeads = 8;
constexpr double kRiseFactor = 1.25;
constexpr size_t kMaxRises = 200;

void keep_earliest(std::optional<Difference>& kept, const Difference& difference) {
  if (!kept || difference.serial < kept->serial) kept = difference;
}

}  // namespace

// A difference, together with what has come of it so far.
struct Root {
  Difference difference;
  // How many of its leads no later pair has used or overwritten. Those that remain are final
  // results.
  uint64_t open_weighty_leads = 0;
  uint64_t open_light_leads = 0;
  bool outranked = false;  // it met a likelier culprit, which was followed from there on

  // Lower for the likelier culprit.
  [[nodiscard]] auto rank() const {
    return std::tuple(difference.kind == Difference::Kind::Uninitialised, difference.minor,
                      difference.serial);
  }
};

// The results of one pair that differ because of a root. A lead is "taken up" when a later pair
// uses or overwrites them. One that is not `weighty` is only weak evidence that the difference
// matters.
struct Lead {
  Lead(std::shared_ptr<Root> from, bool is_weighty) : root(std::move(from)), weighty(is_weighty) {
    ++open_leads();
  }

  void take_up() { open_leads() -= std::exchange(taken_up, true) ? 0 : 1; }
  uint64_t& open_leads() { return weighty ? root->open_weighty_leads : root->open_light_leads; }

  std::shared_ptr<Root> root;
  bool weighty;
  bool taken_up = false;
};

namespace {

void inherit_leads(History& history, const History& from) {
  for (const auto& lead : from.leads) {
    if (history.leads.size() < kMaxLeads && std::ranges::count(history.leads, lead) == 0)
      history.leads.push_back(lead);
  }
}

void take_up(const Datum& datum) {
  for (const auto& lead : datum.history.leads) lead->take_up();
  if (datum.whole) take_up(*datum.whole);
}

// After a write to a part of a storage, the whole has the history of both.
void finish_write(const Node::Result& result) {
  if (!result.contents) {
    if (result.replaced) take_up(*result.replaced);
    return;
  }
  History& history = result.contents->history;
  if (result.replaced) history = result.replaced->history;
  inherit_leads(history, result.datum->history);
  if (!history.change) history.change = result.datum->history.change;
}

std::shared_ptr<Root> inherited_root(const Node& a, const Node& b, Tolerance tolerance) {
  std::shared_ptr<Root> best;
  const auto consider = [&](const Datum& input) {
    for (const auto& lead : history_of(input).leads) {
      std::shared_ptr<Root> other = lead->root;
      if (!best || other->rank() < best->rank()) std::swap(best, other);
      if (other && other != best) other->outranked = true;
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

void Verdicts::settle(const Root& root) {
  if (root.difference.kind == Difference::Kind::Uninitialised) return;
  if (root.open_weighty_leads > 0) {
    keep_earliest(outcomes_.lasting, root.difference);
  } else if (root.open_light_leads > 0) {
    keep_earliest(outcomes_.doubtful, root.difference);
  } else if (!root.outranked) {
    keep_earliest(outcomes_.healed, root.difference);
    ++outcomes_.healed_count;
  }
}

Outcomes Verdicts::finish() {
  for (const auto& root : std::exchange(unsettled_, {})) settle(*root);
  return outcomes_;
}

std::shared_ptr<Root> Verdicts::add_root(const Difference& difference) {
  // A root that no lead refers to cannot change any more. Settling it early only saves memory.
  if (unsettled_.size() >= settle_at_) {
    const auto unreachable =
        std::ranges::partition(unsettled_, [](const auto& root) { return root.use_count() > 1; });
    for (const auto& root : unreachable) settle(*root);
    unsettled_.erase(unreachable.begin(), unreachable.end());
    settle_at_ = 2 * unsettled_.size() + 64;
  }
  return unsettled_.emplace_back(std::make_shared<Root>(Root{difference}));
}

void Verdicts::add_unpaired(const Node& node) {
  for (const Node::Result& result : node.results) {
    History history;
    for (const DatumPtr& input : node.inputs) {
      inherit_leads(history, history_of(*input));
      result.datum->uninitialised |= input->uninitialised && !node.is_view();
    }
    const bool from_outside = result.datum->source != Datum::Source::Computed && !node.is_view();
    if (!node.has_twin && !from_outside) history.change = change_by(node, result, tolerance_);
    result.datum->history = std::move(history);
    if (result.contents || !result.in_place) finish_write(result);
  }
}

std::vector<Likeness> Verdicts::compare_results(const Node& a, const Node& b) const {
  if (a.name != b.name && share_a_result(a, b, tolerance_)) return {};
  // Different ops have different extra results.
  const size_t count =
      std::min({a.results.size(), b.results.size(), a.name == b.name ? SIZE_MAX : 1});
  std::vector<Likeness> results(count);
  for (size_t i = 0; i < count; ++i)
    results[i] = tolerance_.compare(*a.results[i].datum, *b.results[i].datum);
  // One element of a tensor need not be within the tolerance that the tensor is within.
  const bool only_picks = (a.is_view() || a.reads) && a.name == b.name &&
                          a.arguments == b.arguments && !a.inputs.empty() && !b.inputs.empty() &&
                          a.results.size() == b.results.size() &&
                          (count == 0 || a.results[0].datum->size == b.results[0].datum->size) &&
                          tolerance_.compare(*a.inputs[0], *b.inputs[0]) == Likeness::Close;
  if (only_picks) results.clear();
  return results;
}

void Verdicts::add_pair(const Node& a, const Node& b) {
  ++comparison_.pairs;
  const bool identical = a.values == b.values;
  const std::vector<Likeness> results = identical ? std::vector<Likeness>() : compare_results(a, b);
  const Likeness worst = results.empty() ? Likeness::Equal : std::ranges::max(results);
  const bool same_call = a.name == b.name && (a.shapes == b.shapes || a.site == b.site);
  comparison_.alike += worst <= Likeness::Close || same_call ? 1 : 0;
  if (!identical) note_distance(a, b);

  if (worst == Likeness::Different) add_differing(a, b, results);
  for (const Node* node : {&a, &b}) {
    for (const DatumPtr& input : node->inputs) {
      if (worst != Likeness::Unknown) take_up(*input);
    }
    for (const Node::Result& result : node->results) {
      for (size_t i = 0; worst == Likeness::Unknown && i < node->inputs.size(); ++i) {
        const History& before = history_of(*node->inputs[i]);
        inherit_leads(result.datum->history, before);
        if (node->is_view()) result.datum->history.change = before.change;
      }
      if (worst != Likeness::Unknown || !result.in_place || result.contents) finish_write(result);
    }
  }
}

void Verdicts::add_differing(const Node& a, const Node& b, const std::vector<Likeness>& results) {
  const size_t first = std::ranges::find(results, Likeness::Different) - results.begin();
  const Datum& left = *a.results[first].datum;
  std::shared_ptr<Root> root = inherited_root(a, b, tolerance_);
  const bool own_cause = root && root->difference.kind == Difference::Kind::Uninitialised &&
                         a.arguments != b.arguments;
  const bool is_new = !root || own_cause;
  if (is_new) {
    Difference difference = find_cause(a, b, tolerance_);
    if (own_cause) difference = {Difference::Kind::Argument, a.id, b.id};
    difference.distance = distance(left, *b.results[first].datum);
    difference.minor = difference.kind == Difference::Kind::Amplified && left.size == 1;
    difference.serial = comparison_.pairs;
    root = add_root(difference);
  }
  const bool weighty = !root->difference.minor || left.size > 1;
  const bool carried = !is_new || a.reads || b.reads || root->difference.input;
  // An op's results share one lead, because its extra results are often only kept for backward and
  // never read. A result that was written in place belongs to the program, so it gets a lead of its
  // own.
  std::shared_ptr<Lead> shared;
  for (size_t i = 0; i < results.size(); ++i) {
    if (a.results[i].in_place || results[i] != Likeness::Different || shared) continue;
    shared = std::make_shared<Lead>(root, weighty && carried);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto lead = a.results[i].in_place ? nullptr : shared;
    if (a.results[i].in_place && results[i] == Likeness::Different)
      lead = std::make_shared<Lead>(root, weighty);
    if (lead) a.results[i].datum->history = b.results[i].datum->history = {{lead}, nullptr};
  }
}

void Verdicts::note_distance(const Node& a, const Node& b) {
  if (a.results.empty() || b.results.empty() || a.name != b.name || a.is_view()) return;
  const Datum& left = *a.results[0].datum;
  if (!left.floating || left.size < 2 || left.uninitialised) return;
  const double apart = distance(left, *b.results[0].datum).value_or(0);
  std::vector<Rise>& growth = comparison_.growth;
  if (apart > (growth.empty() ? 0 : kRiseFactor * growth.back().distance) &&
      growth.size() < kMaxRises)
    growth.push_back({a.op, a.site, a.step, a.phase, apart});
}

}  // namespace simple_trace::analysis::diff
