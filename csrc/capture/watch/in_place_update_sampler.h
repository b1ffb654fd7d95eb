#pragma once

#include <deque>
#include <map>

#include "base/sweep.h"
#include "capture/describe/running_call.h"
#include "capture/watch/exact_update.h"

namespace simple_trace::capture {

// Measures what rounding takes from the updates that a thread makes to a 16-bit tensor in place.
class InPlaceUpdateSampler {
 public:
  // Sets `running.is_sampled` if end() must follow.
  void begin(RunningCall& running, c10::ArrayRef<c10::IValue> arguments);
  void end(const RunningCall& running);

 private:
  // A tensor that has been updated.
  struct Target {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t first_step = 0;
    int ops_without_cycle = 0;
    bool recurs = false;  // a temporary never does, and so is never sampled
    UpdateWindow window{};
  };
  struct Update {
    std::shared_ptr<Target> target;
    TrainingEvent event;
    bool begins_cycle;
    size_t item;  // of a foreach op
    c10::ScalarType dtype;
    ExactUpdate before;
    Sample after{};
  };

  void add_update(const RunningCall& running, c10::ArrayRef<c10::IValue> arguments, size_t item,
                  const TensorInfo& info, TensorReader& reader);
  static void settle(Update& update, ThreadSink& sink);

  std::map<std::pair<uint64_t, int64_t>, std::shared_ptr<Target>>
      targets_;  // by storage and offset
  Sweeper sweeper_;
  std::deque<Update> running_;
  std::deque<Update> unsettled_;
};

}  // namespace simple_trace::capture
