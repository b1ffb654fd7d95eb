#pragma once

#include <vector>

#include "capture/collectors/stats/tensor_reader.h"
#include "capture/describe/describer.h"
#include "capture/describe/running_call.h"

// Decides which of a call's tensors are read for their statistics, and when.
namespace simple_trace::capture {

// Marks the storages that are new, and reads the inputs that have no statistics from an earlier op,
// such as weights, data from numpy and what a collective wrote. That lets a rule tell a value that
// arrived from one that was computed. Inputs that can wait for the op's end go to `running.unread`.
void read_new_inputs(RunningCall& running, const std::vector<DescribedTensor>& arguments);
// Call it after adding the results. Inputs that already have statistics are read again only if the
// call is `in_doubt` or a result is not finite, to settle whether they were to blame.
void add_unread_inputs(RunningCall& running, bool in_doubt, TensorReader& reader);
void read_inputs_after_error(RunningCall& running);

// Decides which of one thread's results are read, and avoids reading the same bytes twice.
class ResultStats final : public ThreadState::Part {
 public:
  static constexpr auto kSlot = ThreadState::kResultStats;

  void begin(RunningCall& running, c10::ArrayRef<c10::IValue> arguments);
  void fill(RunningCall& running, const std::vector<DescribedTensor>& results, const Needs& needs);
  // Call it when memory may have changed without the tracer seeing it.
  void forget_readings() { recent_.clear(); }

 private:
  // Statistics that are still valid, because neither a kernel nor the program has run since.
  struct Recent {
    uint64_t serial;
    const void* data;
    c10::ScalarType dtype;
    c10::SmallVector<int64_t, 6> sizes;
    c10::SmallVector<int64_t, 6> strides;
    int64_t numel;
    bool contiguous;
    bool gapless;
    stats::Wanted wanted;
    stats::TensorStats stats;
    std::shared_ptr<const PendingStats> late;

    [[nodiscard]] bool describes(const at::Tensor& tensor) const;
  };

  // Gives `info` statistics that still hold, if there are any.
  bool reuse(const at::Tensor& tensor, stats::Wanted wanted, uint64_t oldest_usable,
             TensorInfo& info) const;
  void remember(const at::Tensor& tensor, stats::Wanted wanted, const TensorInfo& info);

  std::vector<Recent> recent_;
  uint64_t readings_ = 0;
};

}  // namespace simple_trace::capture
