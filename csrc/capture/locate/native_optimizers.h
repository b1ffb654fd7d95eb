#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <memory>

#include "capture/describe/operators.h"
#include "session/steps.h"

namespace simple_trace::capture {

// Counts the steps of torch::optim on one thread. It announces nothing, so a step is a series of
// ops with step() among their callers, and an optimizer is known by the storages that it writes to.
// As in Python, only the first counts, for as long as it lives.
class NativeOptimizers {
 public:
  [[nodiscard]] bool is_stepping() const { return stepping_ != nullptr; }
  // `address` is the place in step() from which the op came.
  void note_op_of_step(const Operator& serving, c10::ArrayRef<c10::IValue> arguments,
                       uintptr_t address, const std::shared_ptr<Steps>& steps);
  void end_step();

 private:
  using Storages = std::map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>>;

  std::shared_ptr<Steps> stepping_;
  Storages written_;
  uintptr_t last_address_ = 0;
  uintptr_t closure_address_ = 0;  // where step() first calls its closure, if it has one
  std::weak_ptr<Steps> counted_;
  Storages of_first_;        // its parameters and its state
  int steps_of_others_ = 0;  // since its last
};

}  // namespace simple_trace::capture
