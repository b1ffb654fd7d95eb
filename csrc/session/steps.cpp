#include "session/steps.h"

#include <simple_trace/simple_trace.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>

#include "base/process.h"
#include "session/switches.h"

namespace simple_trace {
namespace {

constexpr int64_t kNotSet = -1;
constexpr size_t kMostGroupsInStep = 1024;

std::atomic<int64_t> step_set_by_hand{kNotSet};
std::atomic<bool> expects_training{false};

}  // namespace

void step(int64_t number) {
  if (number < 0) throw std::invalid_argument("steps count from 0, so give no negative number");
  step_set_by_hand = number;
  update_idle_sessions();
}

void expect_training() {
  if (!expects_training.exchange(true)) update_idle_sessions();
}

bool is_training_expected() {
  return expects_training.load(std::memory_order_relaxed);
}

int64_t Steps::current() const {
  const int64_t given = step_set_by_hand.load(std::memory_order_relaxed);
  return given != kNotSet ? given : count_.load(std::memory_order_relaxed);
}

Counting Steps::counting() const {
  if (step_set_by_hand.load(std::memory_order_relaxed) != kNotSet) return Counting::Given;
  if (python_hooks.load(std::memory_order_relaxed) == nullptr)
    return has_native_optimizer_ || has_updated_manually_ ? Counting::Updates : Counting::Unknown;
  return training_.load(std::memory_order_relaxed) ? Counting::Updates : Counting::Passes;
}

bool Steps::may_restart() const {
  return expects_training && counting() == Counting::Passes;
}

bool Steps::counts_without_ops() const {
  return step_set_by_hand != kNotSet || (has_optimizer_ && !has_scaler_);
}

void Steps::begin_training() {
  const std::lock_guard lock(process::mutex());
  if (training_) return;
  count_ = 0;
  training_ = true;
  update_idle_sessions();
}

bool Steps::optimizer_began(const PyWeakRef& optimizer, const void* first_parameter) {
  const std::lock_guard lock(process::mutex());
  if (!optimizer_.alive()) {
    optimizer_ = optimizer;
    groups_in_step_.clear();
  }
  if (optimizer_ == optimizer) {
    // DeepSpeed calls step() once for each group. Only the next call shows if more follow.
    const bool continues = !has_new_gradients_.exchange(false) && !groups_in_step_.empty() &&
                           groups_in_step_.size() < kMostGroupsInStep &&
                           std::ranges::count(groups_in_step_, first_parameter) == 0;
    if (continues) {
      --count_;
      update_idle_sessions();
    } else {
      groups_in_step_.clear();
    }
    groups_in_step_.push_back(first_parameter);
  }
  of_last_update_ = current();
  return optimizer_ == optimizer;
}

void Steps::optimizer_ended() {
  const std::lock_guard lock(process::mutex());
  has_optimizer_ = true;
  stepped_since_scaler_ = true;
  ++count_;
  update_idle_sessions();
}

void Steps::note_native_optimizer() {
  note_training();
  has_native_optimizer_ = true;
}

bool Steps::may_update_manually() const {
  return !has_optimizer_ && !has_native_optimizer_;
}

void Steps::manual_update_ended(bool has_updated) {
  awaits_manual_update_ = false;
  if (!has_updated || !may_update_manually()) return;
  has_updated_manually_ = true;
  ++count_;
}

bool Steps::is_first_backward(int graph_task) {
  int first = -1;
  return first_graph_task_.compare_exchange_strong(first, graph_task) || first == graph_task;
}

void Steps::scaler_updated() {
  note_training();
  if (!stepped_since_scaler_.exchange(false)) ++count_;
}

}  // namespace simple_trace
