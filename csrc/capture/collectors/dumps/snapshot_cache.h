#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <set>
#include <tuple>
#include <vector>

#include "capture/collectors/dumps/call_snapshot.h"
#include "capture/collectors/dumps/module_inputs.h"
#include "capture/collectors/dumps/open_call.h"

namespace simple_trace::capture {

// Keeps copies of calls' arguments, within one budget, in case a later finding wants their dumps.
// docs/evidence.md says which are dropped first.
class SnapshotCache {
 public:
  static constexpr size_t kBudget = 512 << 20;

  // Copies the snapshot's borrowed storages, as far as there is room.
  std::shared_ptr<const DumpFiles> add(const Call& call, const DumpStore::Reason& reason,
                                       CallSnapshot call_snapshot) {
    TensorSnapshot& arguments = call_snapshot.arguments;
    const bool is_large = arguments.bytes() > kMostRoutineBytes ||
                          std::ranges::any_of(arguments.pieces, [](const auto& piece) {
                            return !piece.why_lost.empty();
                          });
    if (reason.item && is_large) arguments.select(*reason.item);
    const bool is_deliberate = reason.kind == Kind::Deliberate;
    if (is_deliberate)
      arguments.shrink_to(kMostRoutineBytes,
                          "it is large, and the op's NaN or Inf looked deliberate");
    // A copy could spoil the program's recovery.
    if (call.ran_out_of_memory()) arguments.shrink_to(0, "the device had run out of memory");
    arguments.shrink_to(kMostBytesInSnapshot, kOverBudget);

    const Place place{call.op, call.where.site, call.where.phase};
    if (std::ranges::count(entries_, place, &Entry::place) == kMostForOnePlace) {
      // One from the middle goes, since a report names either an early origin or the latest.
      size_t seen = 0;
      std::erase_if(entries_, [&](const Entry& entry) {
        return entry.place == place && ++seen == kMostForOnePlace / 2;
      });
    }
    arguments.shrink_to(make_room(arguments.bytes(), /*may_drop_faults=*/!is_deliberate),
                        kOverBudget);
    arguments.copy_borrowed(call_snapshot.target);
    if (entries_.size() >= kMostEntries) return nullptr;

    const bool is_first =
        reason.kind == Kind::Origin && places_.size() < kMostPlaces && places_.insert(place).second;
    entries_.push_back({place, call.where.step, reason.kind, is_first, arguments.bytes(),
                        call_snapshot.module_inputs, nullptr});
    return entries_.back().dump_files =
               std::make_shared<DumpFiles>(std::move(call_snapshot).to_dump_files());
  }

  // The same for the inputs of a module.
  void add(ModuleCalls::Entry entry, TensorSnapshot inputs, bool may_use_device) {
    inputs.shrink_to(kMostBytesInSnapshot, kOverBudget);
    inputs.shrink_to(make_room(inputs.bytes(), /*may_drop_faults=*/false), kOverBudget);
    inputs.copy_borrowed(may_use_device ? CopyTo::SameDevice : CopyTo::Host);
    entry.inputs = std::make_shared<TensorSnapshot>(std::move(inputs));
    module_calls.add(std::move(entry));
  }

  // Entries stay for one more step, since a step's last fault may be found only in the next.
  void begin_step(int64_t step) {
    module_calls.begin_step(step);
    std::erase_if(entries_, [&](const Entry& entry) {
      return !entry.is_first && std::abs(step - entry.step) > 1;
    });
  }

  ModuleCalls module_calls;

 private:
  static constexpr size_t kMostBytesInSnapshot = SnapshotCache::kBudget / 2;
  static constexpr size_t kMostEntries = 256;
  static constexpr size_t kMostForOnePlace = 8;
  static constexpr size_t kMostPlaces = 10'000;
  static constexpr std::string_view kOverBudget =
      "there was no room for it in the budget of memory";

  using Kind = DumpStore::Reason::Kind;
  using Place = std::tuple<const Op*, const Site*, Phase>;

  struct Entry {
    Place place;
    int64_t step;
    Kind kind;
    bool is_first;  // the first origin at its place, which is the one that a report names
    size_t bytes;   // of its arguments
    std::shared_ptr<const TensorSnapshot> module_inputs;
    std::shared_ptr<const DumpFiles> dump_files;
  };

  [[nodiscard]] size_t used() const {
    size_t bytes = 0;
    std::vector<const TensorSnapshot*> inputs;
    for (const ModuleCalls::Entry& call : module_calls.all()) inputs.push_back(call.inputs.get());
    for (const Entry& entry : entries_) {
      bytes += entry.bytes;
      if (entry.module_inputs) inputs.push_back(entry.module_inputs.get());
    }
    std::ranges::sort(inputs);
    inputs.erase(std::ranges::unique(inputs).begin(), inputs.end());
    for (const TensorSnapshot* snapshot : inputs) bytes += snapshot->bytes();
    return bytes;
  }

  // Returns how much room there is, which may be less than is wanted.
  size_t make_room(size_t wanted, bool may_drop_faults) {
    const auto worth = [](const Entry& entry) {
      return std::pair(entry.kind != Kind::Deliberate, entry.is_first);
    };
    while (true) {
      const size_t room = kBudget - std::min(kBudget, used());
      if (room >= wanted && entries_.size() < kMostEntries) return room;
      const auto least = std::ranges::min_element(entries_, {}, worth);
      const bool is_deliberate = least != entries_.end() && least->kind == Kind::Deliberate;
      if (!is_deliberate && room < wanted && module_calls.drop_oldest()) continue;
      if (least == entries_.end() || !(is_deliberate || may_drop_faults)) return room;
      entries_.erase(least);
    }
  }

  std::vector<Entry> entries_;  // oldest first
  std::set<Place> places_;
};

}  // namespace simple_trace::capture
