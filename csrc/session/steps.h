#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "session/hooks.h"

namespace simple_trace {

// The process has an optimizer, so the passes that are counted so far may be followed by training.
void expect_training();
bool is_training_expected();

// Counts the steps of training or inference from what any thread observes.
class Steps {
 public:
  struct Part {
    virtual ~Part() = default;
  };

  [[nodiscard]] int64_t current() const;
  [[nodiscard]] Counting counting() const;
  [[nodiscard]] bool is_training() const { return training_.load(std::memory_order_relaxed); }
  // The step in which an optimizer last began its work.
  [[nodiscard]] int64_t of_last_update() const { return of_last_update_; }
  // Whether steps can be counted without seeing ops, because an optimizer or the program ends them
  // and no loss scaler can skip one.
  [[nodiscard]] bool counts_without_ops() const;
  // Whether the count is likely to start again, which only the ops of a backward pass would show.
  [[nodiscard]] bool may_restart() const;

  // A backward pass or an optimizer was seen, so module calls no longer end steps, and the count
  // starts again.
  void note_training() {
    if (!training_.load(std::memory_order_relaxed)) [[unlikely]]
      begin_training();
  }
  void note_backward() {
    note_training();
    if (!has_new_gradients_.load(std::memory_order_relaxed)) has_new_gradients_ = true;
  }
  void note_scaler() { has_scaler_ = true; }
  void module_returned_without_grad() { ++count_; }
  // Returns whether optimizer_ended() must follow. Only the first optimizer counts, for as long as
  // it lives. `first_parameter` tells its parameter groups apart.
  bool optimizer_began(const PyWeakRef& optimizer, const void* first_parameter);
  void optimizer_ended();
  // These two are for torch::optim, whose steps show only in the ops that they run.
  void note_native_optimizer();
  void native_steps_ended(int count) { count_ += count; }
  // These four are for a loop that has no optimizer.
  [[nodiscard]] bool may_update_manually() const;
  void await_manual_update() { awaits_manual_update_ = true; }
  [[nodiscard]] bool awaits_manual_update() const {
    return awaits_manual_update_.load(std::memory_order_relaxed);
  }
  void manual_update_ended(bool has_updated);
  // Whether it is the first of autograd's graph tasks that has been asked about.
  bool is_first_backward(int graph_task);
  // A loss scaler updates its scale once a step, whether or not it let the optimizer run.
  void scaler_updated();

  std::unique_ptr<Part> manual_updates;  // the capture layer's; use it under process::mutex()

 private:
  void begin_training();

  std::atomic<int64_t> count_{0};
  std::atomic<int64_t> of_last_update_{0};
  std::atomic<bool> training_{false};
  std::atomic<bool> has_new_gradients_{false};
  std::atomic<bool> stepped_since_scaler_{false};
  std::atomic<bool> has_optimizer_{false};
  std::atomic<bool> has_scaler_{false};
  std::atomic<bool> has_native_optimizer_{false};
  std::atomic<bool> awaits_manual_update_{false};
  std::atomic<bool> has_updated_manually_{false};
  std::atomic<int> first_graph_task_{-1};
  PyWeakRef optimizer_;
  std::vector<const void*> groups_in_step_;  // each by its first parameter
};

}  // namespace simple_trace
