#include "analysis/diff/leftovers.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "analysis/diff/leads.h"

namespace simple_trace::analysis::diff {
namespace {

using Standing = History::Standing;

// A run's leftovers by their size.
class Lookalikes {
 public:
  Lookalikes(const Leftovers& leftovers, Tolerance tolerance) : tolerance_(tolerance) {
    for (const DatumPtr& datum : leftovers.contents) {
      if (!datum->known) continue;
      fingerprints_.insert(datum->fingerprint);
      by_size_[datum->size].push_back(datum.get());
    }
  }

  [[nodiscard]] bool has(const Datum& datum) const {
    constexpr size_t kMostTried = 1000;
    const auto found = by_size_.find(datum.size);
    if (!datum.known || found == by_size_.end()) return false;
    const auto newest = std::span(found->second).last(std::min(found->second.size(), kMostTried));
    return fingerprints_.contains(datum.fingerprint) ||
           std::ranges::any_of(
               newest, [&](const Datum* other) { return tolerance_.accepts(datum, *other); });
  }

 private:
  Tolerance tolerance_;
  std::unordered_set<uint64_t> fingerprints_;
  std::unordered_map<int64_t, std::vector<const Datum*>> by_size_;
};

std::unordered_set<uint64_t> pairs_in(const Leftovers& leftovers) {
  std::unordered_set<uint64_t> pairs;
  for (const DatumPtr& datum : leftovers.contents) {
    if (datum->history.standing != Standing::Differs) pairs.insert(datum->history.pair);
  }
  pairs.erase(0);
  return pairs;
}

}  // namespace

void hold_open(const Leftovers& own, const Leftovers& other, Tolerance tolerance) {
  const Lookalikes others(other, tolerance);
  for (const DatumPtr& datum : own.contents) {
    const History& history = datum->history;
    if (history.leads.empty() || history.standing == Standing::Agrees) continue;
    // The runs may have come back together through ops that have no counterparts.
    if (history.standing == Standing::Unknown && others.has(*datum)) continue;
    for (const auto& lead : history.leads) {
      if (own.are_alive) lead->make_final();
      lead->root->unproved = true;
    }
  }
  // A recording follows storages, so it cannot tell whether a view of a living one is alive.
  for (const DatumPtr& view : own.views) {
    if (view->history.standing != Standing::Differs) continue;
    for (const auto& lead : view->history.leads) lead->root->unproved = true;
  }
}

const Change* first_lasting_change(const Leftovers& own, const Leftovers& other,
                                   Tolerance tolerance) {
  const Lookalikes others(other, tolerance);
  const auto kept_here = pairs_in(own);
  const auto kept_there = pairs_in(other);
  for (const DatumPtr& datum : own.contents) {
    const Change* change = datum->history.change.get();
    if (change == nullptr || datum->uninitialised || !kept_there.contains(change->shared) ||
        kept_here.contains(change->shared)) {
      continue;
    }
    // A result of another size, such as a statistic, is an extra one and replaces nothing.
    const bool replaces =
        change->in_place || (change->before && change->before->size == datum->size);
    if (replaces && !others.has(*datum)) return change;
  }
  return nullptr;
}

}  // namespace simple_trace::analysis::diff
