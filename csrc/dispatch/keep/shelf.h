#pragma once

#include <memory>
#include <set>
#include <tuple>
#include <vector>

#include "dispatch/keep/module_inputs.h"
#include "dispatch/keep/scene.h"

namespace simple_trace::dispatch {

// The copies that wait to see whether harm follows, within one budget. docs/evidence.md gives the
// rules for what goes first.
class Shelf {
 public:
  static constexpr size_t kBudget = 512 << 20;

  // Copies what is on loan in the scene, as far as there is room.
  std::shared_ptr<const Exhibit> add(const Call& call, const Evidence::Claim& claim, Scene scene);
  // The same for the inputs of a module.
  void add(ModuleCalls::Entry entry, Picture inputs, bool may_use_device);
  void begin_step(int64_t step);

  ModuleCalls module_calls;

 private:
  using Kind = Evidence::Claim::Kind;
  using Place = std::tuple<const Op*, const Site*, Phase>;

  struct Entry {
    Place place;
    int64_t step;
    Kind kind;
    bool is_first;  // origin at its place, which is the one that a report names if several do harm
    size_t bytes;   // of its arguments
    std::shared_ptr<const Picture> module_inputs;
    std::shared_ptr<const Exhibit> exhibit;
  };

  [[nodiscard]] size_t used() const;
  // Returns how much room there is, which may be less than is wanted.
  size_t make_room(size_t wanted, bool may_drop_faults);

  std::vector<Entry> entries_;  // oldest first
  std::set<Place> places_;
};

}  // namespace simple_trace::dispatch
