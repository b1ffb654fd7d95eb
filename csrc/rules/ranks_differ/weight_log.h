#pragma once

#include <bit>
#include <deque>
#include <filesystem>
#include <map>

#include "check/rule.h"

namespace simple_trace::rules {

// The statistics of one rank's parameters after some of its steps, for comparison with other ranks.
struct WeightLog {
  static constexpr int64_t kBeforeAnyStep = -1;
  static bool has_room_for_a_weight(size_t weights, Coverage& coverage) {
    constexpr size_t kMostWeights = 20'000;
    return has_room(weights, kMostWeights, "parameters to compare between ranks", coverage);
  }

  // DDP's ranks, the name, the size, and how many others with those came before.
  using Key = std::tuple<uint32_t, uint32_t, int64_t, int>;
  struct Reading {
    stats::Summary stats;
    std::optional<double> gradient_norm{};
    std::shared_ptr<const Call> at{};  // null before any step
    bool bypasses_wrapper = false;
    bool may_be_meant = false;  // a difference, given what the program has done up to now
    bool follows_gap = false;
    std::optional<double> raw_gradient_norm{};  // as the backward pass left it
  };
  struct Weight {
    Key key;
    Symbol name;
    bool is_ddps = false;
    bool is_shard = false;  // of a DTensor
    bool is_of_norm = false;
    bool is_averaged = false;
    bool lived_to_end = false;
    std::map<int64_t, Reading> by_step{};
  };

  int rank = process::kNoRank;
  std::filesystem::path recording{};
  std::deque<Weight> weights{};
  bool splits_model = false;  // the ranks exchange activations
  bool has_shards = false;
  bool has_own_layers = false;  // it may, as a stage of a pipeline or a host of experts
};

// Fills the log of one rank.
class WeightLogger final : public Rule {
 public:
  explicit WeightLogger(const Context& context)
      : Rule(context), log{run().process.rank, run().process.path} {
    subscribe(events().computed, &WeightLogger::computed);
    subscribe(events().gradient_arrived, &WeightLogger::gradient_arrived);
    subscribe(events().stepped, &WeightLogger::stepped);
    subscribe(events().backward_began, &WeightLogger::backward_began);
    subscribe(events().finished, &WeightLogger::finish);
  }

  WeightLog log;

 private:
  static constexpr int64_t kLatestStepsKept = 32;

  // Every early step, and then ever fewer.
  static bool is_kept_for_good(int64_t step) {
    const auto number = static_cast<uint64_t>(step);
    return step <= 0 || std::bit_width(number) - std::countr_zero(number) <= 4;
  }

  // Only the first of several steps with one number is kept.
  static void add_reading(WeightLog::Weight& weight, int64_t step,
                          const WeightLog::Reading& reading) {
    auto& readings = weight.by_step;
    readings.try_emplace(step, reading);
    const auto last_old = std::reverse_iterator(readings.upper_bound(step - kLatestStepsKept));
    if (last_old != readings.rend() && !is_kept_for_good(last_old->first))
      readings.erase(last_old->first);
  }

  struct State {
    WeightLog::Weight* weight = nullptr;
    std::optional<stats::Summary> at_start;
    std::optional<double> raw_gradient_norm;
    uint64_t gaps = 0;  // as they were at its last step
    bool is_averaged = false;
    bool may_be_meant = false;
  };

  void computed(const Call& call) {
    if (!call.op->is(Op::kCollective)) return;
    const bool is_backward = model::is_backward(call);
    reduced_in_backward_ |= is_backward;
    log.has_own_layers |= call.op->has(Fact::Sends, Fact::Receives, Fact::AllToAll);
    for (const Value& argument : call.arguments) {
      if (!model::has_storage(argument) || is_backward) continue;
      if (model::Parameter* parameter = training().parameter_of(argument.tensor)) {
        states_[*parameter].is_averaged = true;
      } else if (!call.where.site->module.empty() && argument.tensor.role.empty()) {
        log.splits_model = true;
      }
    }
  }

  void gradient_arrived(model::Parameter& parameter, const TrainingEvent& /*seen*/,
                        bool /*accumulated*/) {
    if (parameter.gradients == 1 && parameter.steps_held == 0)
      states_[parameter].at_start = parameter.stats;
    states_[parameter].raw_gradient_norm = parameter.gradient_norm;
  }

  void stepped(const TrainingEvent& step, std::span<const model::SteppedParameter> all) {
    // Beside an optimizer, an update by hand is a nudge that will be undone.
    if (step.updater == model::kByHand && training().has_optimizer()) return;
    const auto stepping = std::make_shared<const Call>(step.at.head());
    for (const model::SteppedParameter& held : all) {
      model::Parameter& parameter = *held.parameter;
      State& state = states_[parameter];
      if (state.weight == nullptr && !meet(held, state)) continue;
      const bool went_through_wrapper =
          parameter.use.where.label.text().ends_with("DataParallel.forward");
      const bool bypasses_wrapper = state.weight->is_ddps && !went_through_wrapper &&
                                    !reduced_in_backward_ && parameter.use.op != nullptr;
      // A program that has trained through the wrapper may have finished with it.
      has_used_wrapper_ |= went_through_wrapper;
      state.may_be_meant |= held.seen.has(TrainingEvent::kCustomReduction) ||
                            (has_used_wrapper_ && !reduced_in_backward_);
      const bool follows_gap = std::exchange(state.gaps, run().gaps()) != run().gaps();
      if (!parameter.stats || !parameter.stats->all_finite()) continue;
      add_reading(*state.weight, step.updater == model::kByHand ? updates_ : step.at.where.step,
                  {*parameter.stats, parameter.gradient_norm,
                   bypasses_wrapper ? std::make_shared<const Call>(parameter.use.head()) : stepping,
                   bypasses_wrapper, state.may_be_meant, follows_gap, state.raw_gradient_norm});
    }
    has_stepped_ = true;
  }

  void backward_began(const model::BackwardPass& /*pass*/) {
    if (!std::exchange(has_stepped_, false)) return;
    reduced_in_backward_ = false;
    ++updates_;
  }

  void finish() {
    states_.for_each([](const model::Parameter& /*parameter*/, const State& state) {
      if (state.weight == nullptr) return;
      state.weight->is_averaged = state.is_averaged;
      state.weight->lived_to_end = true;
    });
  }

  bool meet(const model::SteppedParameter& held, State& state) {
    const model::Parameter& parameter = *held.parameter;
    if (!WeightLog::has_room_for_a_weight(log.weights.size(), run().coverage)) return false;
    const int same_name = same_name_[{parameter.name.id(), parameter.span.elements}]++;
    log.weights.push_back(
        {{held.seen.replicas.id(), parameter.name.id(), parameter.span.elements, same_name},
         parameter.name,
         !held.seen.replicas.empty(),
         held.seen.has(TrainingEvent::kIsShard),
         parameter.use.op != nullptr && parameter.use.op->has(Fact::NormalisesUnits)});
    log.has_shards |= held.seen.has(TrainingEvent::kIsShard);
    state.weight = &log.weights.back();
    if (state.at_start) add_reading(*state.weight, WeightLog::kBeforeAnyStep, {*state.at_start});
    return true;
  }

  model::ParameterSlot<State> states_;
  std::map<std::pair<uint32_t, int64_t>, int> same_name_;
  bool reduced_in_backward_ = false;  // since the last step
  bool has_used_wrapper_ = false;
  bool has_stepped_ = false;
  int64_t updates_ = 0;  // stands for the step in a program with no optimizer
};

}  // namespace simple_trace::rules
