#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "event/call.h"

// Under autocast, two kernels in five are casts. One that keeps its source's range has nearly the
// same statistics, so on a device it is not worth a launch of its own.
namespace simple_trace::capture {

// The statistics of a result that fills its storage, for the next cast of it.
class CastSource {
 public:
  CastSource() = default;
  // `epoch` is that of KnownStorages.
  CastSource(const at::Tensor& tensor, std::shared_ptr<const PendingStats> late, uint64_t epoch);

  // Those of `result`, which is a cast or a clone of all of `source`, or null if it has to be read.
  // They serve only once, so that memory which is written outside the dispatcher is read again.
  std::shared_ptr<const PendingStats> infer(const at::Tensor& source, const at::Tensor& result,
                                            uint64_t epoch);

 private:
  std::shared_ptr<const PendingStats> late_;
  uint64_t epoch_ = 0;
  uint32_t version_ = 0;  // shows a write by an op that was not traced
  c10::ScalarType dtype_ = c10::ScalarType::Undefined;
};

}  // namespace simple_trace::capture
