#pragma once

#include <vector>

#include "dispatch/describe/describer.h"
#include "dispatch/describe/running_call.h"
#include "dispatch/measure/tensor_reader.h"

// What the analyses need to tell a value that arrived from one that was computed.
namespace simple_trace::dispatch {

// Marks the storages that are new, and reads the inputs whose values no op has shown: weights, data
// from numpy, what a collective wrote. Those that can wait for the op's end go to `running.unread`.
void meet_inputs(RunningCall& running, const std::vector<DescribedTensor>& arguments);
// Call it after adding the results. Inputs that were shown before are read again only if a result
// is not finite, which settles whether they were to blame, or if the call is `in_doubt` already.
void add_unread_inputs(RunningCall& running, bool in_doubt, TensorReader& reader);
void read_inputs_after_error(RunningCall& running);

// Decides which of one thread's results are read, and avoids reading the same bytes twice.
class ResultFigures {
 public:
  void begin(RunningCall& running);
  void fill(RunningCall& running, const std::vector<DescribedTensor>& results, const Needs& needs);
  // For when memory may have changed unseen.
  void forget_readings() { recent_.clear(); }

 private:
  // Figures that still hold: no kernel has run since, and the program has not had control.
  struct Recent {
    uint64_t serial;
    const void* data;
    c10::ScalarType dtype;
    c10::SmallVector<int64_t, 6> sizes;
    c10::SmallVector<int64_t, 6> strides;
    int64_t numel;
    bool contiguous;
    bool gapless;
    values::Wanted wanted;
    values::Figures figures;
    std::shared_ptr<const LateFigures> late;

    [[nodiscard]] bool describes(const at::Tensor& tensor) const;
  };

  // Gives `info` figures that still hold, if there are any.
  bool reuse(const at::Tensor& tensor, values::Wanted wanted, uint64_t oldest_usable,
             TensorInfo& info) const;
  void remember(const at::Tensor& tensor, values::Wanted wanted, const TensorInfo& info);

  std::vector<Recent> recent_;
  uint64_t readings_ = 0;
};

}  // namespace simple_trace::dispatch
