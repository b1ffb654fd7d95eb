// The part of Training that finds the steps of a loop without an optimizer. Such a step writes to
// parameters what it has computed from their own gradients.

#include <utility>

#include "model/operands.h"
#include "model/training.h"

namespace simple_trace::model {

std::shared_ptr<Parameter> Training::owner_of_gradient_in(const Value& value) const {
  if (!has_storage(value)) return nullptr;
  const TensorInfo& tensor = value.tensor;
  if (const auto own = gradients_.find({tensor.storage, tensor.offset}); own != gradients_.end())
    return own->second.lock();
  const auto* derived = from_gradients_.find(tensor.storage);
  return derived != nullptr ? derived->lock() : nullptr;
}

void Training::follow_gradients(const Call& call) {
  const auto note_update = [&](const std::shared_ptr<Parameter>& parameter) {
    if (std::exchange(parameter->is_being_updated, true)) return;
    parameter->optimizer = kByHand;
    updated_by_hand_.push_back(
        {parameter,
         {.kind = TrainingEvent::Kind::Held,
          .flags = TrainingEvent::kTrainable | TrainingEvent::kHasGradient}});
    update_by_hand_.take_head_of(call);
  };
  const auto is_unheld = [](const std::shared_ptr<Parameter>& parameter) {
    return parameter && (parameter->optimizer == 0 || parameter->optimizer == kByHand);
  };
  if (call.op->has(Fact::ReplacesData) && call.arguments.size() == 2) {
    const auto owner = owner_of_gradient_in(call.arguments[1]);
    if (is_unheld(owner) && owner.get() == parameter_of(call.arguments[1].tensor))
      note_update(owner);
    return;
  }
  if (call.op->is(Op::kView) || std::ranges::none_of(call.arguments, [&](const Value& argument) {
        return is_unheld(owner_of_gradient_in(argument));
      })) {
    return;
  }
  for (size_t position = 0; position < call.results.size(); ++position) {
    const TensorInfo* result = tensor_in(call.results, position);
    if (result == nullptr) continue;
    const Parameter* written = result->written ? parameter_of(*result) : nullptr;
    for (const Value* input : inputs_of(call, position)) {
      const auto owner = owner_of_gradient_in(*input);
      if (!is_unheld(owner) || input->tensor.elements() != result->elements()) continue;
      if (owner.get() == written && input->tensor.storage != result->storage) note_update(owner);
      if (written == nullptr) from_gradients_.set(*result, owner);
    }
  }
}

void Training::end_update_by_hand() {
  if (updated_by_hand_.empty()) return;
  const std::vector<SteppedParameter> updated = std::exchange(updated_by_hand_, {});
  for (const SteppedParameter& held : updated) held.parameter->is_being_updated = false;
  ++steps_;
  const TrainingEvent step{
      .kind = TrainingEvent::Kind::Stepped, .at = update_by_hand_, .updater = kByHand};
  events_.stepped(step, updated);
}

}  // namespace simple_trace::model
