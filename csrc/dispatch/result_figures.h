#pragma once

#include <array>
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

  // Whether the tensor's memory holds values yet. Keeps track of that as a side effect.
  bool has_values(const Frame& frame, const TensorInfo& tensor);
  void read(const at::Tensor& tensor, values::Wanted wanted, bool wait, uint64_t oldest_usable,
            TensorInfo& info);

  std::vector<Recent> recent_;
  uint64_t readings_ = 0;
  // The newest storages that were allocated, or handed to a collective, and not filled since.
  std::array<uint64_t, 32> unfilled_{};
  size_t next_unfilled_ = 0;
};

}  // namespace simple_trace::dispatch
