#include "rules/silent/weight_log.h"

#include <bit>

namespace simple_trace::analysis::silent {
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

class WeightLogger final : public Rule {
 public:
  WeightLogger(Run& run, WeightLog& log) : Rule(run), log_(log) {}

  void computed(const Call& call) override {
    if (!call.op->is(Op::kCollective)) return;
    const bool is_backward = model::is_backward(call);
    reduced_in_backward_ |= is_backward;
    for (const Value& argument : call.arguments) {
      if (!model::has_storage(argument) || is_backward) continue;
      if (model::Parameter* parameter = training().parameter_of(argument.tensor)) {
        states_[*parameter].is_averaged = true;
      } else if (!call.where.site->module.empty() && argument.tensor.role.empty()) {
        log_.splits_model = true;
      }
    }
  }

  void gradient_arrived(model::Parameter& parameter, const TrainingEvent& /*seen*/,
                        bool /*accumulated*/) override {
    if (parameter.gradients == 1 && parameter.steps_held == 0)
      states_[parameter].at_start = parameter.stats;
  }

  void stepped(const TrainingEvent& step, std::span<const model::Held> all) override {
    // Beside an optimizer, an update by hand is a nudge that will be undone.
    if (step.updater == model::kByHand && training().has_optimizer()) return;
    const auto stepping = std::make_shared<const Call>(step.at.head());
    for (const model::Held& held : all) {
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
      const bool follows_gap = std::exchange(state.gaps, run().gaps) != run().gaps;
      if (!parameter.stats || !parameter.stats->all_finite()) continue;
      add_reading(*state.weight, step.updater == model::kByHand ? updates_ : step.at.where.step,
                  {*parameter.stats, parameter.gradient_norm,
                   bypasses_wrapper ? std::make_shared<const Call>(parameter.use.head()) : stepping,
                   bypasses_wrapper, state.may_be_meant, follows_gap});
    }
    has_stepped_ = true;
  }

  void backward_begins(std::span<const model::Loss> /*losses*/) override {
    if (!std::exchange(has_stepped_, false)) return;
    reduced_in_backward_ = false;
    ++updates_;
  }

  void finish() override {
    states_.for_each([](const model::Parameter& /*parameter*/, const State& state) {
      if (state.weight == nullptr) return;
      state.weight->is_averaged = state.is_averaged;
      state.weight->lived_to_end = true;
    });
  }

 private:
  struct State {
    WeightLog::Weight* weight = nullptr;
    std::optional<stats::Summary> at_start;
    uint64_t gaps = 0;  // as they were at its last step
    bool is_averaged = false;
    bool may_be_meant = false;
  };

  bool meet(const model::Held& held, State& state) {
    const model::Parameter& parameter = *held.parameter;
    if (!WeightLog::has_room_for_a_weight(log_.weights.size(), run().coverage)) return false;
    const int namesakes = namesakes_[{parameter.name.id(), parameter.span.elements}]++;
    log_.weights.push_back(
        {{held.seen.replicas.id(), parameter.name.id(), parameter.span.elements, namesakes},
         parameter.name,
         !held.seen.replicas.empty()});
    state.weight = &log_.weights.back();
    if (state.at_start) add_reading(*state.weight, WeightLog::kBeforeAnyStep, {*state.at_start});
    return true;
  }

  WeightLog& log_;
  model::ByParameter<State> states_;
  std::map<std::pair<uint32_t, int64_t>, int> namesakes_;
  bool reduced_in_backward_ = false;  // since the last step
  bool has_used_wrapper_ = false;
  bool has_stepped_ = false;
  int64_t updates_ = 0;  // stands for the step in a program with no optimizer
};

}  // namespace

std::unique_ptr<Rule> WeightLog::follow(Run& run) {
  return std::make_unique<WeightLogger>(run, *this);
}

}  // namespace simple_trace::analysis::silent
