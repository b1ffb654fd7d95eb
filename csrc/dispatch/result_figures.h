#pragma once

#include <vector>

#include "dispatch/describe.h"
#include "dispatch/frame.h"

namespace simple_trace::dispatch {

// Decides which of one thread's results are read, and avoids reading the same bytes twice.
class ResultFigures {
 public:
  void begin(Frame& frame);
  void fill(Frame& frame, const std::vector<DescribedTensor>& results, const Details& details);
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
