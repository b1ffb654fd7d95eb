#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include "values/figures.h"

namespace simple_trace::dispatch {

// Totals of a plain tensor on any accelerator, by ordinary torch ops queued on its current stream.
class DeviceTotals {
 public:
  // Queues the work and returns. Throws if the backend lacks an op that it needs.
  DeviceTotals(const at::Tensor& tensor, values::Wanted wanted);

  [[nodiscard]] bool ready() const;
  [[nodiscard]] values::Totals wait() const;

 private:
  values::Wanted wanted_;
  int64_t numbers_ = 0;
  // On the host, a row for each piece of the tensor. They are filled once `done_` has passed.
  at::Tensor reals_;
  at::Tensor integers_;
  at::Tensor sketches_;
  c10::Device device_;
  c10::Event done_;
};

}  // namespace simple_trace::dispatch
