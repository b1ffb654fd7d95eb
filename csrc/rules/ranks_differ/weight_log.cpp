#include "rules/ranks_differ/weight_log.h"

#include <bit>

namespace simple_trace::rules {
namespace {

constexpr int64_t kLatestStepsKept = 32;

// Every early step, and then ever fewer.
bool is_kept_for_good(int64_t step) {
  const auto number = static_cast<uint64_t>(step);
  return step <= 0 || std::bit_width(number) - std::countr_zero(number) <= 4;
}

// Only the first of several steps with one number is kept.
void add_reading(WeightLog::Weight& weight, int64_t step, const WeightLog::Reading& reading) {
  auto& readings = weight.by_step;
  readings.try_emplace(step, reading);
  const auto last_old = std::reverse_iterator(readings.upper_bound(step - kLatestStepsKept));
  if (last_old != readings.rend() && !is_kept_for_good(last_old->first))
    readings.erase(last_old->first);
}

}  // namespace

WeightLogger::WeightLogger(const Context& context)
    : Rule(context), log{run().process.rank, run().process.path} {
  subscribe(events().computed, &WeightLogger::computed);
  subscribe(events().gradient_arrived, &WeightLogger::gradient_arrived);
  subscribe(events().stepped, &WeightLogger::stepped);
  subscribe(events().backward_began, &WeightLogger::backward_began);
  subscribe(events().finished, &WeightLogger::finish);
}

void WeightLogger::computed(const Call& call) {
  if (!call.op->is(Op::kCollective)) return;
  const bool is_backward = model::is_backward(call);
  reduced_in_backward_ |= is_backward;
  for (const Value& argument : call.arguments) {
    if (!model::has_storage(argument) || is_backward) continue;
    if (model::Parameter* parameter = training().parameter_of(argument.tensor)) {
      states_[*parameter].is_averaged = true;
    } else if (!call.where.site->module.empty() && argument.tensor.role.empty()) {
      log.splits_model = true;
    }
  }
}

void WeightLogger::gradient_arrived(model::Parameter& parameter, const TrainingEvent& /*seen*/,
                                    bool /*accumulated*/) {
  if (parameter.gradients == 1 && parameter.steps_held == 0)
    states_[parameter].at_start = parameter.stats;
}

void WeightLogger::stepped(const TrainingEvent& step,
                           std::span<const model::SteppedParameter> all) {
  // Beside an optimizer, an update by hand is a nudge that will be undone.
  if (step.updater == model::kByHand && training().has_optimizer()) return;
  const auto stepping = std::make_shared<const Call>(step.at.head());
  for (const model::SteppedParameter& held : all) {
    model::Parameter& parameter = *held.parameter;
    State& state = states_[parameter];
    if (state.weight == nullptr && !meet(held, state)) continue;
    const bool went_through_wrapper =
        parameter.use.where.label.text().ends_with("DataParallel.forward");
    const bool bypasses_wrapper =
        !went_through_wrapper && !reduced_in_backward_ && parameter.use.op != nullptr;
    // A program that has trained through the wrapper may have finished with it.
    has_used_wrapper_ |= went_through_wrapper;
    state.may_be_meant |= held.seen.has(TrainingEvent::kCustomReduction) ||
                          (has_used_wrapper_ && !reduced_in_backward_);
    const bool follows_gap = std::exchange(state.gaps, run().gaps()) != run().gaps();
    if (!parameter.stats || !parameter.stats->all_finite()) continue;
    add_reading(*state.weight, step.updater == model::kByHand ? updates_ : step.at.where.step,
                {*parameter.stats, parameter.gradient_norm,
                 bypasses_wrapper ? std::make_shared<const Call>(parameter.use.head()) : stepping,
                 bypasses_wrapper, state.may_be_meant, follows_gap});
  }
  has_stepped_ = true;
}

void WeightLogger::backward_began(const model::BackwardPass& /*pass*/) {
  if (!std::exchange(has_stepped_, false)) return;
  reduced_in_backward_ = false;
  ++updates_;
}

void WeightLogger::finish() {
  states_.for_each([](const model::Parameter& /*parameter*/, const State& state) {
    if (state.weight == nullptr) return;
    state.weight->is_averaged = state.is_averaged;
    state.weight->lived_to_end = true;
  });
}

bool WeightLogger::meet(const model::SteppedParameter& held, State& state) {
  const model::Parameter& parameter = *held.parameter;
  if (!WeightLog::has_room_for_a_weight(log.weights.size(), run().coverage)) return false;
  const int namesakes = namesakes_[{parameter.name.id(), parameter.span.elements}]++;
  log.weights.push_back(
      {{held.seen.replicas.id(), parameter.name.id(), parameter.span.elements, namesakes},
       parameter.name,
       !held.seen.replicas.empty()});
  state.weight = &log.weights.back();
  if (state.at_start) add_reading(*state.weight, WeightLog::kBeforeAnyStep, {*state.at_start});
  return true;
}

}  // namespace simple_trace::rules
