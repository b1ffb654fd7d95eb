#pragma once

#include <atomic>
#include <cstdint>

#include "session/hooks.h"

namespace simple_trace {

// Counts the steps of training or inference from what any thread observes.
class Steps {
 public:
  [[nodiscard]] int64_t current() const;

  // A backward pass or an optimizer was seen, so module calls no longer end steps.
  void note_training() {
    if (!training_.load(std::memory_order_relaxed)) training_ = true;
  }
  [[nodiscard]] bool counts_module_calls() const;
  // Whether steps can be counted without seeing ops, because an optimizer or the program ends them
  // and no loss scaler can skip one.
  [[nodiscard]] bool counts_without_ops() const;
  void note_scaler() { has_scaler_ = true; }
  void module_returned_without_grad() { ++count_; }
  // Only the first optimizer counts, for as long as it lives.
  void optimizer_stepped(const Watched& optimizer);
  // A loss scaler updates its scale once a step, whether or not it let the optimizer run.
  void scaler_updated();

 private:
  std::atomic<int64_t> count_{0};
  std::atomic<bool> training_{false};
  std::atomic<bool> stepped_since_scaler_{false};
  std::atomic<bool> has_optimizer_{false};
  std::atomic<bool> has_scaler_{false};
  Watched optimizer_;
};

}  // namespace simple_trace
