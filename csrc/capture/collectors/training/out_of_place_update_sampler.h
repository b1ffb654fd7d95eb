#pragma once

#include <deque>

#include "capture/collectors/training/exact_update.h"
#include "capture/describe/running_call.h"
#include "capture/storages/storage_map.h"

namespace simple_trace::capture {

// Like InPlaceUpdateSampler, for updates that make new tensors, as `average = 0.99 * average + ...`
// does. A series' sums pass from an operand to the result if their values are close, and so in the
// end come back to the op that began the update.
class OutOfPlaceUpdateSampler {
 public:
  // Give them the top-level calls.
  void begin(const RunningCall& running, c10::ArrayRef<c10::IValue> arguments);
  void end(const RunningCall& running, c10::ArrayRef<c10::IValue> results);

 private:
  struct HalfTensor {
    Symbol name;
    StorageSpan span;
    c10::ScalarType dtype;
  };
  struct Series {
    int ops_in_cycle = 0;
    UpdateWindow window;
    std::optional<HalfTensor> half;  // the latest that held the values
  };
  struct Followed {
    std::shared_ptr<Series> series;  // it is filled in when the op that made the tensor is settled
    int distance;  // in ops, from the last that made a new tensor out of a 16-bit one
  };
  struct Operand {
    std::shared_ptr<Series> series{};
    std::optional<HalfTensor> half{};
  };
  struct Link {
    Call at;
    ExactUpdate before;
    std::array<Operand, 2> operands;  // that may be the old values
    std::vector<int64_t> strides;
    int distance;
    Sample after{};
    std::shared_ptr<Series> series = std::make_shared<Series>();
  };

  // Null if the tensor is not followed.
  Followed* find(const at::Tensor& tensor);
  static void settle(Link& link, ThreadSink& sink);

  StorageMap<Followed> followed_;  // those without a series are no longer followed
  std::optional<Link> running_;
  std::deque<Link> unsettled_;
};

}  // namespace simple_trace::capture
