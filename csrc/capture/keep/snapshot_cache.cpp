#include "capture/keep/snapshot_cache.h"

#include <algorithm>
#include <cstdlib>

#include "capture/keep/open_call.h"

namespace simple_trace::capture {
namespace {

constexpr size_t kMostBytesInSnapshot = SnapshotCache::kBudget / 2;
constexpr size_t kMostEntries = 256;
constexpr size_t kMostForOnePlace = 8;
constexpr size_t kMostPlaces = 10'000;
constexpr std::string_view kOverBudget = "there was no room for it in the budget of memory";

}  // namespace

std::shared_ptr<const DumpFiles> SnapshotCache::add(const Call& call,
                                                    const DumpStore::Reason& reason,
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

void SnapshotCache::add(ModuleCalls::Entry entry, TensorSnapshot inputs, bool may_use_device) {
  inputs.shrink_to(kMostBytesInSnapshot, kOverBudget);
  inputs.shrink_to(make_room(inputs.bytes(), /*may_drop_faults=*/false), kOverBudget);
  inputs.copy_borrowed(may_use_device ? CopyTo::SameDevice : CopyTo::Host);
  entry.inputs = std::make_shared<TensorSnapshot>(std::move(inputs));
  module_calls.add(std::move(entry));
}

// Entries stay for one more step, since a step's last fault may be found only in the next.
void SnapshotCache::begin_step(int64_t step) {
  module_calls.begin_step(step);
  std::erase_if(entries_, [&](const Entry& entry) {
    return !entry.is_first && std::abs(step - entry.step) > 1;
  });
}

size_t SnapshotCache::used() const {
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

size_t SnapshotCache::make_room(size_t wanted, bool may_drop_faults) {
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

}  // namespace simple_trace::capture
