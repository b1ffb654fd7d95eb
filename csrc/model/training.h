#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "model/events.h"
#include "model/storages.h"

namespace simple_trace::model {

// Follows one process's parameters, gradients and optimizers through its calls and training events.
class Training : public Subscriber {
 public:
  Training(Events& events, Storages& storages);

  // Give it each of the program's calls that has returned.
  void add(const Call& call);
  void add(const TrainingEvent& event);
  // Announces the step, if the program has been updating parameters without an optimizer.
  void end_update_by_hand();
  // For the call by which backward() makes the gradient of a loss.
  [[nodiscard]] Loss loss_at(const Call& call) const;

  // Null unless the tensor lies within a known parameter, or within the whole one that FSDP gathers
  // from it.
  [[nodiscard]] Parameter* parameter_of(const TensorInfo& tensor) const;
  // The tensor's own, or else those that it had as a result, if nothing has written to it since.
  [[nodiscard]] const stats::Summary* stats_of(const TensorInfo& tensor) const;
  [[nodiscard]] const KnownValues& values() const { return values_; }
  // Whether forward ops are running under no_grad(), and not in a reentrant checkpoint.
  [[nodiscard]] bool is_graph_off() const { return is_graph_off_; }
  // The latest event of the kind Mode. Its op is null if there has been none.
  [[nodiscard]] const TrainingEvent& model_call() const { return model_call_; }
  // Those of all optimizers together.
  [[nodiscard]] int64_t steps() const { return steps_; }
  // The most steps of optimizers through which one parameter has been followed.
  [[nodiscard]] int64_t longest_training() const { return longest_training_; }
  // Whether the process has made one, which need not have stepped.
  [[nodiscard]] bool has_optimizer() const { return has_optimizer_; }
  [[nodiscard]] bool has_loss_scaler() const { return has_loss_scaler_; }

 private:
  // By storage and offset, since many parameters or gradients may share one flat buffer.
  template <class Pointer>
  using ByPlace = std::map<std::pair<uint64_t, int64_t>, Pointer>;

  void release(uint64_t address, const TensorInfo* argument);
  bool has_room_for_a_parameter(size_t count);

  void note_stats(const TensorInfo& tensor);
  void note_write(const Call& call, const TensorInfo& result);
  void note_layer(const Call& call);
  void note_scale(const Call& call);
  void end_top_level(const Call& call);
  void note_replaced_data(const Call& call);
  void note_uses(const Call& call);
  // These two are in by_hand.cpp.
  void follow_gradients(const Call& call);
  [[nodiscard]] std::shared_ptr<Parameter> owner_of_gradient_in(const Value& value) const;
  const std::shared_ptr<Parameter>& meet(const StorageSpan& span, Symbol name);
  [[nodiscard]] std::shared_ptr<Parameter> shard_named(Symbol name) const;
  void note_gradient(const TrainingEvent& event);
  // Returns whether it is in other memory than before.
  bool place_gradient(const std::shared_ptr<Parameter>& parameter, const TrainingEvent& seen);

  Events& events_;
  Storages& storages_;
  KnownValues values_;
  ByPlace<std::shared_ptr<Parameter>> parameters_;
  ByPlace<std::weak_ptr<Parameter>> gradients_;
  std::unordered_map<uint32_t, std::weak_ptr<Parameter>> shards_;  // that optimizers hold, by name
  std::shared_ptr<Parameter> unknown_;  // stands in for one that cannot be followed
  StorageId scaled_loss_ = 0;           // the latest, and its value without a scaler's factor
  double unscaled_loss_ = 0;
  std::vector<SteppedParameter> held_;
  // The storages whose values the program has computed from a parameter's gradient.
  StorageSlot<std::weak_ptr<Parameter>> from_gradients_;
  std::vector<SteppedParameter> updated_by_hand_;
  Call update_by_hand_;
  TrainingEvent model_call_;
  std::set<WeightKey> first_layers_;
  bool awaits_first_layer_ = true;
  bool is_graph_off_ = false;
  uint64_t serials_ = 0;
  int64_t steps_ = 0;
  int64_t longest_training_ = 0;
  bool has_optimizer_ = false;
  bool has_loss_scaler_ = false;
};

}  // namespace simple_trace::model
