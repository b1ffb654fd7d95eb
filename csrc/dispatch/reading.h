#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "dispatch/device_totals.h"
#include "trace/event.h"

namespace simple_trace::dispatch {

// The figures of one tensor of any kind. On an accelerator they arrive later.
class Reading final : public LateFigures {
 public:
  // Empty if the values cannot be read safely. Never waits for a device, and holds on to no part of
  // `tensor`.
  static std::optional<Reading> start(const at::Tensor& tensor, values::Wanted wanted);

  [[nodiscard]] bool is_on_host() const { return !values_.from_device; }
  [[nodiscard]] bool ready() const override;
  [[nodiscard]] values::Figures wait() const override;

 private:
  // The values, or the positions of a sparse tensor's values.
  struct Part {
    values::Totals totals;
    std::shared_ptr<const DeviceTotals> from_device;

    [[nodiscard]] values::Totals wait() const { return from_device ? from_device->wait() : totals; }
  };

  static std::optional<Part> read_plain(const at::Tensor& tensor, values::Wanted wanted);
  static std::optional<Reading> start_sparse(const at::Tensor& tensor, values::Wanted wanted);

  values::Wanted wanted_;
  Part values_;
  std::vector<Part> indices_;
  int64_t implicit_zeros_ = 0;
};

}  // namespace simple_trace::dispatch
