#pragma once

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <map>
#include <memory>

#include "capture/describe/operators.h"
#include "capture/describe/running_call.h"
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
                       uintptr_t address, const std::shared_ptr<Steps>& steps) {
    // With a closure, there may be no op between one call of step() and the next.
    const bool starts_closure = closure_address_ != 0
                                    ? address == closure_address_ && address != last_address_
                                    : serving.op->has(Fact::StartsBackward);
    if (stepping_ != steps || starts_closure) {
      end_step();
      stepping_ = steps;
      steps->note_native_optimizer();
      if (starts_closure) closure_address_ = address;
    }
    last_address_ = address;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!serving.schema->arguments[i].written) continue;
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        if (const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage())
          written_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
      });
    }
  }

  void end_step() {
    const std::shared_ptr<Steps> steps = std::exchange(stepping_, nullptr);
    closure_address_ = 0;
    if (!steps) return;
    const auto is_freed = [](const auto& entry) { return entry.second.expired(); };
    Storages written = std::exchange(written_, {});
    std::erase_if(written, is_freed);
    if (counted_.lock() != steps) of_first_.clear();
    const bool first_is_gone = of_first_.empty() || std::ranges::any_of(of_first_, is_freed);
    const bool is_first = std::ranges::any_of(
        written, [&](const auto& entry) { return of_first_.contains(entry.first); });
    if (!is_first && !first_is_gone && ++steps_of_others_ < kMostStepsOfOthers) return;
    steps->native_steps_ended(is_first || first_is_gone ? 1 : steps_of_others_);
    steps_of_others_ = 0;
    counted_ = steps;
    // It may have been destroyed between its last op and this one.
    of_first_ = is_first && first_is_gone ? Storages() : std::move(written);
  }

 private:
  // An optimizer without state leaves no sign when it is destroyed, except that others go on alone.
  static constexpr int kMostStepsOfOthers = 16;

  using Storages = std::map<const c10::StorageImpl*, WeakStorage>;

  std::shared_ptr<Steps> stepping_;
  Storages written_;
  uintptr_t last_address_ = 0;
  uintptr_t closure_address_ = 0;  // where step() first calls its closure, if it has one
  std::weak_ptr<Steps> counted_;
  Storages of_first_;        // its parameters and its state
  int steps_of_others_ = 0;  // since its last
};

}  // namespace simple_trace::capture
