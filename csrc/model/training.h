#pragma once

#include <map>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/coverage.h"
#include "model/nesting.h"
#include "model/parameter.h"

namespace simple_trace::model {

// What a backward pass starts from.
struct Loss {
  Call call;  // its first argument is the loss, and its line is the one that calls backward()
  std::optional<double> value{};  // without a loss scaler's factor
  bool is_scaled = false;
};

// A parameter as its optimizer leaves it after a step.
struct Held {
  std::shared_ptr<Parameter> parameter;
  TrainingEvent seen;

  [[nodiscard]] bool has_gradient() const {
    return seen.has(TrainingEvent::kHasGradient) && !parameter->gradient_was_zeroed;
  }
};

// Hears what Training finds. The ops inside kernels and those of a backend's threads are left out.
class TrainingObserver {
 public:
  virtual ~TrainingObserver() = default;

  // An op that makes values has returned. Training still has the statistics from before it.
  virtual void computed(const Call& /*call*/) {}
  // A top-level op has returned, outside any backward pass. It may be an optimizer's, because
  // nothing else tells those from a closure's.
  virtual void ran_forward(const Call& /*call*/) {}
  // Whatever was known about this storage no longer holds, because its number is free or reused.
  virtual void forget(uint64_t /*storage*/) {}
  virtual void parameter_dies(Parameter& /*parameter*/) {}
  // There are none if the program gave backward() a gradient of its own.
  virtual void backward_begins(std::span<const Loss> /*losses*/) {}
  virtual void backward_ended() {}
  // It `accumulated` if it was added to an earlier gradient that nothing had cleared.
  virtual void gradient_arrived(Parameter& /*parameter*/, const TrainingEvent& /*seen*/,
                                bool /*accumulated*/) {}
  virtual void gradient_written(Parameter& /*parameter*/, const Call& /*call*/,
                                const TensorInfo& /*result*/) {}
  virtual void stepped(const TrainingEvent& /*step*/, std::span<const Held> /*held*/) {}
  // The kinds Moved, Rounded and Graph. The parameter is null if it is about none.
  virtual void sighted(const TrainingEvent& /*training event*/, Parameter* /*parameter*/) {}
};

// Follows one process's losses, parameters, gradients and optimizers through its calls and
// training events.
class Training {
 public:
  explicit Training(Coverage& coverage) : coverage_(coverage) {}

  void add_observer(TrainingObserver& observer) { observers_.push_back(&observer); }

  void begin(const Call& call);
  void end(const Call& call);
  void add(const TrainingEvent& training_event);
  // Ends any backward pass or update by hand, since the run may end with one.
  void finish();

  // Null unless the tensor lies within a known parameter.
  [[nodiscard]] Parameter* parameter_of(const TensorInfo& tensor) const;
  // The tensor's own, or else those that it had as a result, if nothing has written to it since.
  [[nodiscard]] const stats::Summary* stats_of(const TensorInfo& tensor) const;
  // Those of all optimizers together.
  [[nodiscard]] int64_t steps() const { return steps_; }
  // The most steps of optimizers through which one parameter has been followed.
  [[nodiscard]] int64_t longest_training() const { return longest_training_; }
  // Whether the process has made one, which need not have stepped.
  [[nodiscard]] bool has_optimizer() const { return has_optimizer_; }
  [[nodiscard]] bool has_loss_scaler() const { return has_loss_scaler_; }

 private:
  struct Storage {
    stats::Summary stats;  // of this part of it
    int64_t offset = 0;
    int64_t elements = 0;
  };
  // By storage and offset, since many parameters or gradients may share one flat buffer.
  template <class Pointer>
  using ByPlace = std::map<std::pair<uint64_t, int64_t>, Pointer>;

  template <class Event>
  void tell(const Event& event) {
    for (TrainingObserver* observer : observers_) event(*observer);
  }
  void forget(uint64_t storage);
  bool has_room_for_a_parameter(size_t count);
  void forget_new(const Values& values);
  void follow_backward(const Call& call);
  void end_backward();
  void remember(const StorageSpan& span, const stats::Summary& stats);
  void note_stats(const TensorInfo& tensor);
  void note_write(const Call& call, const TensorInfo& result);
  void note_scale(const Call& call);
  void end_top_level(const Call& call);
  void note_loss(const Call& call);
  void note_replaced_data(const Call& call);
  void note_uses(const Call& call);
  // These three are in by_hand.cpp.
  void follow_gradients(const Call& call);
  [[nodiscard]] std::shared_ptr<Parameter> owner_of_gradient_in(const Value& value) const;
  void end_update_by_hand();
  const std::shared_ptr<Parameter>& meet(const StorageSpan& span, Symbol name);
  // Returns whether it is in other memory than before.
  bool place_gradient(const std::shared_ptr<Parameter>& parameter, const TrainingEvent& seen);
  [[nodiscard]] const stats::Summary* stats_of(const StorageSpan& span) const;

  Coverage& coverage_;
  std::vector<TrainingObserver*> observers_;
  Nesting nesting_;
  std::unordered_map<uint64_t, Storage> storages_;
  ByPlace<std::shared_ptr<Parameter>> parameters_;
  ByPlace<std::weak_ptr<Parameter>> gradients_;
  std::shared_ptr<Parameter> unknown_;  // stands in for one that cannot be followed
  std::vector<Loss> losses_;            // if a backward pass comes next
  std::pair<uint64_t, double>
      scaled_loss_;   // the latest one's storage, and its value without a scaler's factor
  ThreadId trainer_;  // the thread that last made a loss
  std::vector<Held> held_;
  // The storages whose values the program has computed from a parameter's gradient.
  std::unordered_map<uint64_t, std::weak_ptr<Parameter>> from_gradients_;
  std::vector<Held> updated_by_hand_;
  Call update_by_hand_;
  uint64_t serials_ = 0;
  int64_t steps_ = 0;
  int64_t longest_training_ = 0;
  bool is_in_backward_ = false;
  bool has_optimizer_ = false;
  bool has_loss_scaler_ = false;
};

}  // namespace simple_trace::model
