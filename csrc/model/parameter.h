#pragma once

#include <map>
#include <memory>

#include "base/sweep.h"
#include "model/known_values.h"

namespace simple_trace::model {

// Stands for the optimizer where the program's own ops subtract the gradients.
inline constexpr uint64_t kByHand = UINT64_MAX;

// A weight's name and size, which it shares with its counterpart in a copy of the model.
using WeightKey = std::pair<uint32_t, int64_t>;
inline WeightKey key_of(Symbol name, const StorageSpan& span) {
  return {name.id(), span.elements};
}

// A tensor that is trained, or could be. It is known by its memory, since names need not be unique.
struct Parameter : std::enable_shared_from_this<Parameter> {
  uint64_t serial = 0;  // rises in the order in which they were met
  Symbol name;          // empty if it belongs to no module
  StorageSpan span;
  std::optional<stats::Summary> stats;
  Writer initialiser;  // before it was met
  bool began_constant = false;
  bool is_matrix = false;    // it has been used with two dimensions or more
  Call use;                  // the latest forward call that could train it; its op may be null
  int64_t steps_at_use = 0;  // see Training::steps()
  uint64_t optimizer = 0;    // the latest that has held it in a step
  int64_t steps_held = 0;
  uint64_t writes = 0;   // by ops
  uint64_t changes = 0;  // writes that cannot have left it as it was, and steps that moved it

  bool is_being_updated = false;  // by hand, and that has not been announced yet

  int64_t steps_at_gradient = -1;  // when an optimizer last found one
  uint64_t gradients = 0;          // how many backward passes have given it one
  bool has_had_gradient = false;   // that was not known to be all zeros
  StorageSpan gradient;
  uint64_t gradient_serial = 0;  // changes when the gradient moves to other memory
  // It is infinite if the gradient is not finite. An optimizer's scratch work on it is left out.
  std::optional<double> gradient_norm;
  bool gradient_was_zeroed = false;  // since it last came, and not by the optimizer's step
  bool gradient_is_clear = false;    // the same, by anything
};

// How far an update has moved a matrix of weights, relative to its size. It is empty for other
// tensors, and for those that began as a constant, whose first steps are rightly large.
inline std::optional<double> relative_step(const TrainingEvent& update,
                                           const Parameter* parameter) {
  if (update.kind != TrainingEvent::Kind::Moved || parameter == nullptr || !parameter->is_matrix ||
      parameter->began_constant || !(update.size > 0))
    return std::nullopt;
  return update.moved / update.size;
}

// A value for each of some parameters, which goes when its parameter does.
template <class State>
class ParameterSlot {
 public:
  State& operator[](Parameter& parameter) {
    if (const auto found = entries_.find(parameter.serial); found != entries_.end())
      return found->second.state;
    sweeper_.make_room(entries_,
                       [](const auto& entry) { return entry.second.parameter.expired(); });
    return (entries_[parameter.serial] = {parameter.weak_from_this()}).state;
  }

  // In the order in which they were met.
  template <class Visit>
  void for_each(const Visit& visit) {
    for (auto& [serial, entry] : entries_) {
      if (const auto parameter = entry.parameter.lock()) visit(*parameter, entry.state);
    }
  }

 private:
  struct Entry {
    std::weak_ptr<Parameter> parameter;
    State state{};
  };

  std::map<uint64_t, Entry> entries_;
  Sweeper sweeper_;
};

}  // namespace simple_trace::model
