#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "capture/collectors/stats/device_reader.h"
#include "event/call.h"
#include "event/consumer.h"

namespace simple_trace::capture {

// Gives one op's tensors their statistics, whatever their layout and device: those on the CPU at
// once, and those on each accelerator together.
class TensorReader {
 public:
  explicit TensorReader(const Needs& needs, bool may_wait = true)
      : needs_(needs), waits_(may_wait && needs.waits_for_devices) {}

  // Does nothing if the values cannot be read safely. `info` must stay in place until send().
  void add(const at::Tensor& tensor, stats::Wanted wanted, stats::Role role, TensorInfo& info);
  // For a result that an op has set to zero. A device needs no kernel for that, nor do we.
  void add_zeros(const at::Tensor& tensor, stats::Wanted wanted, stats::Role role,
                 TensorInfo& info);
  // Whether a result has been added whose statistics are not known yet.
  [[nodiscard]] bool awaits_results() const { return awaits_results_; }
  // Queues the work on the accelerators. Their statistics come as `late`, unless a consumer waits
  // for them.
  void send() {
    if (!queued_.empty()) send_queued();
  }

 private:
  struct Queued {
    // The tensor's values and, if it is sparse, their positions.
    c10::SmallVector<TensorRequest, 1> parts;
    int64_t implicit_zeros;
    TensorInfo* info;
  };

  void read(const at::Tensor& tensor, stats::Wanted wanted, stats::Role role, TensorInfo& info);
  // Whether the tensor's rows get fingerprints. If so, they count against the call's limit.
  bool takes_rows(const at::Tensor& tensor);
  void add_sparse(const at::Tensor& tensor, stats::Wanted wanted, stats::Role role,
                  TensorInfo& info);
  void add_parts(Queued reading);
  void send_queued();
  // The tensors must be on one device. Returns false if a second try would give more exact
  // statistics.
  bool send_group(std::span<Queued> group);

  const Needs& needs_;
  bool waits_;
  std::vector<Queued> queued_;
  bool awaits_results_ = false;
  int64_t rows_left_ = stats::kMostRows;
};

}  // namespace simple_trace::capture
