#include "session/steps.h"

#include <simple_trace/simple_trace.h>

#include <mutex>
#include <stdexcept>

#include "base/process.h"
#include "session/switches.h"

namespace simple_trace {
namespace {

constexpr int64_t kNotSet = -1;
std::atomic<int64_t> step_set_by_hand{kNotSet};

}  // namespace

void step(int64_t number) {
  if (number < 0) throw std::invalid_argument("steps count from 0, so give no negative number");
  step_set_by_hand = number;
  rest_or_wake();
}

int64_t Steps::current() const {
  const int64_t given = step_set_by_hand.load(std::memory_order_relaxed);
  return given != kNotSet ? given : count_.load(std::memory_order_relaxed);
}

bool Steps::counts_module_calls() const {
  return !training_.load(std::memory_order_relaxed) &&
         step_set_by_hand.load(std::memory_order_relaxed) == kNotSet;
}

bool Steps::counts_without_ops() const {
  return step_set_by_hand != kNotSet || (has_optimizer_ && !has_scaler_);
}

void Steps::optimizer_stepped(const Watched& optimizer) {
  const std::lock_guard lock(process::mutex());
  if (!optimizer_.alive()) optimizer_ = optimizer;
  if (optimizer_ != optimizer) return;
  has_optimizer_ = true;
  stepped_since_scaler_ = true;
  ++count_;
  rest_or_wake();
}

void Steps::scaler_updated() {
  note_training();
  if (!stepped_since_scaler_.exchange(false)) ++count_;
}

}  // namespace simple_trace
