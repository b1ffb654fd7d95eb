#include "model/iterations.h"

#include <utility>

#include "model/operands.h"

namespace simple_trace::model {

Iterations::Sign Iterations::end(const Call& call) {
  const Sign sign = sign_in(call);
  if (sign < strongest_) return Sign::None;
  return strongest_ = sign;
}

Iterations::Sign Iterations::sign_in(const Call& call) {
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

}  // namespace simple_trace::model
