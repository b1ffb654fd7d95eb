#pragma once

#include <utility>

#include "event/call.h"
#include "model/operands.h"

namespace simple_trace::model {

// Finds where one turn of the program's loop ends. That is where the step changes, but a program
// with no optimizer, or one that infers with gradients on, stays in one step.
class Iterations {
 public:
  // What ends an iteration, from the weakest sign to the strongest. A stronger one replaces a
  // weaker.
  enum class Sign : uint8_t { None, ModelRunsAgain, InferenceStep, BackwardPass, TrainingStep };

  // Give it each of the program's top-level calls as it ends. Returns None within an iteration.
  Sign end(const Call& call) {
    const Sign sign = sign_in(call);
    if (sign < strongest_) return Sign::None;
    return strongest_ = sign;
  }

 private:
  Sign sign_in(const Call& call) {
    const Where& where = call.where;
    const bool was_in_backward = is_in_backward_;
    is_in_backward_ = is_backward(call);
    // The count starts again when training begins.
    if (const int64_t before = std::exchange(step_, where.step); before >= 0 && step_ > before)
      return std::exchange(has_gradients_, false) ? Sign::TrainingStep : Sign::InferenceStep;
    has_gradients_ |= is_in_backward_ || where.phase == Phase::Optimizer;
    if (is_in_backward_) return was_in_backward ? Sign::None : Sign::BackwardPass;
    if (strongest_ > Sign::ModelRunsAgain || where.site->module.empty() || call.results.empty() ||
        !has_storage(call.results[0]) || !call.results[0].tensor.in_graph) {
      return Sign::None;
    }
    for (const Value& argument : call.arguments) {
      if (!has_storage(argument) || !argument.tensor.trainable) continue;
      if (first_site_ == nullptr)
        std::tie(first_site_, first_parameter_) = std::pair(where.site, argument.tensor.storage);
      if (where.site == first_site_ && argument.tensor.storage == first_parameter_)
        return Sign::ModelRunsAgain;
    }
    return Sign::None;
  }

  Sign strongest_ = Sign::None;
  int64_t step_ = -1;
  bool is_in_backward_ = false;
  bool has_gradients_ = false;  // from this step
  const Site* first_site_ = nullptr;
  uint64_t first_parameter_ = 0;  // its storage
};

}  // namespace simple_trace::model
