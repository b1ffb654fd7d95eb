// A gradient that a step has used is not cleared, so later steps use it again.

#include <spdlog/fmt/fmt.h>

#include "analysis/silent/rule.h"

namespace simple_trace::analysis::silent {
namespace {

constexpr int kTimesReused = 3;

class StaleGradient final : public Rule {
 public:
  using Rule::Rule;

  void backward_begins(std::span<const flow::Loss> losses) override {
    finish();
    if (!losses.empty()) backward_ = losses.front().call.head();
  }

  void gradient_written(flow::Parameter& parameter, const Call& call,
                        const TensorInfo& /*result*/) override {
    State& state = states_[parameter];
    if (flow::is_backward(call) && call.op->has(Fact::AddsScaled)) {
      state.was_added_to = state.was_used;
    } else if (state.was_added_to && !parameter.gradient_is_clear) {
      // Clipping or averaging the sum leaves the old gradient in it.
      state.shrank_in_step |= call.where.phase == Phase::Optimizer && call.op->has(Fact::Mul);
    } else if (parameter.gradient_is_clear || call.op->is(Op::kOverwrites)) {
      state.was_used = state.was_added_to = false;
    } else {
      state.may_decay |= state.was_used;
    }
  }

  // A GAN adds to its discriminator's old gradients and then clears them, so only a step counts.
  void stepped(const Sighting& step, std::span<const flow::Held> all) override {
    for (const flow::Held& held : all) {
      flow::Parameter& parameter = *held.parameter;
      State& state = states_[parameter];
      const uint64_t updates = parameter.writes + parameter.changes;
      // Some optimizers do their own accumulating, and update only at some of their steps.
      const bool is_used = held.has_gradient() && !parameter.gradient_is_clear &&
                           std::exchange(state.updates, updates) != updates;
      const bool is_same = std::exchange(state.gradient_serial, parameter.gradient_serial) ==
                           parameter.gradient_serial;
      if (!is_used && is_same && held.has_gradient()) continue;
      const double norm = parameter.gradient_norm.value_or(Sighting::kUnknown);
      if (!is_same || !state.was_added_to) state.first_norm = norm;
      if (is_used && is_same && state.was_added_to && ++state.reuses == kTimesReused) {
        if (!stale_) stale_ = {step.at};
        if (stale_->names.empty() && norm > 0 && state.first_norm > 0)
          stale_->figures =
              fmt::format("the gradient's norm was {:.3g} when it was fresh, and is {:.3g} now",
                          state.first_norm, norm);
        stale_->names.push_back(parameter.name);
        stale_->may_decay |= state.may_decay || state.shrank_in_step;
      }
      state.was_used = is_used;
      state.was_added_to = false;
    }
    // An update by hand may come in several parts.
    if (step.optimizer != flow::kByHand) finish();
  }

  void finish() override {
    if (const auto stale = std::exchange(stale_, {})) report(*stale);
  }

 private:
  struct State {
    uint64_t gradient_serial = 0;  // these two as they were at the last step
    uint64_t updates = 0;
    bool was_used = false;      // by a step, and not cleared since
    bool was_added_to = false;  // after that
    bool may_decay = false;
    bool shrank_in_step = false;
    int reuses = 0;
    double first_norm = 0;
  };

  struct Stale {
    Call step;
    std::vector<Symbol> names{};
    std::string figures{};
    bool may_decay = false;
  };

  void report(const Stale& stale) {
    const auto& [step, names, figures, may_decay] = stale;
    Finding finding = finding_at(
        "stale_gradient", !may_decay && !run().misses_ops,
        fmt::format("{} updated {} times with gradients that an earlier step had already used",
                    parameters_then(names, "was", "were"), kTimesReused),
        step);
    add_related(finding, "backward", backward_);
    finding.add("figures", figures);
    add_parameters(finding, names);
    finding.add("fix", may_decay ? "Unless the old gradient is meant to decay, call zero_grad() "
                                   "between each step and the next backward()."
                                 : "Call zero_grad() between each step and the next backward().");
    run().report(std::move(finding));
  }

  flow::ByParameter<State> states_;
  std::optional<Stale> stale_;
  Call backward_;
};

}  // namespace

std::unique_ptr<Rule> make_stale_gradient(Run& run) {
  return std::make_unique<StaleGradient>(run);
}

}  // namespace simple_trace::analysis::silent
