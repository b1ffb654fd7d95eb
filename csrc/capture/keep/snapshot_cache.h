#pragma once

#include <memory>
#include <set>
#include <tuple>
#include <vector>

#include "capture/keep/call_snapshot.h"
#include "capture/keep/module_inputs.h"

namespace simple_trace::capture {

// Keeps copies of calls' arguments, within one budget, in case a later finding wants their dumps.
// docs/evidence.md says which are dropped first.
class SnapshotCache {
 public:
  static constexpr size_t kBudget = 512 << 20;

  // Copies the snapshot's borrowed storages, as far as there is room.
  std::shared_ptr<const DumpFiles> add(const Call& call, const DumpStore::Reason& reason,
                                       CallSnapshot call_snapshot);
  // The same for the inputs of a module.
  void add(ModuleCalls::Entry entry, TensorSnapshot inputs, bool may_use_device);
  void begin_step(int64_t step);

  ModuleCalls module_calls;

 private:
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

  [[nodiscard]] size_t used() const;
  // Returns how much room there is, which may be less than is wanted.
  size_t make_room(size_t wanted, bool may_drop_faults);

  std::vector<Entry> entries_;  // oldest first
  std::set<Place> places_;
};

}  // namespace simple_trace::capture
