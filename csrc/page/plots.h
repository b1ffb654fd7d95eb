#pragma once

#include <spdlog/fmt/fmt.h>

#include <cmath>
#include <filesystem>
#include <set>

#include "model/operands.h"
#include "model/run.h"
#include "page/step_grid.h"

namespace simple_trace::page {

// What the page plots by step for one recording.
class Plots : public model::Subscriber {
 public:
  explicit Plots(model::Run& run)
      : run_(run), counts_passes_(stays_in_first_step(run.process.path)) {
    subscribe(run.events.read, &Plots::follow_step);
    subscribe(run.events.call_ended, &Plots::call_ended);
    subscribe(run.events.backward_began, &Plots::backward_began);
    subscribe(run.events.gradient_arrived, &Plots::gradient_arrived);
    subscribe(run.events.stepped, &Plots::stepped);
    subscribe(run.events.update_measured, &Plots::update_measured);
  }

  // call it once, at the end
  [[nodiscard]] nlohmann::ordered_json json() {
    // FSDP computes with a gathered copy of each shard that it trains.
    std::set<uint64_t> copies;
    for (const auto& [serial, name] : unheld_) {
      if (held_names_.contains(name.text())) copies.insert(serial);
    }
    return {{"unit", counts_passes_ && passes_ > 1 ? "backward pass" : "step"},
            {"losses", losses_.json()},
            {"memory", memory_.json()},
            {"activations", activations_.json()},
            {"gradients", gradients_.json(copies, /*sorts_by_key=*/true)},
            {"updates", updates_.json({}, /*sorts_by_key=*/true)}};
  }

 private:
  static constexpr size_t kMostUnheld = 5000;

  static bool stays_in_first_step(const std::filesystem::path& path) {
    recording::Reader ends(
        path, {.wants_values = [](const Op& /*op*/) { return false; }, .only_ends = true});
    while (const recording::ReadEvent* event = ends.next()) {
      if (event->call->where.step > 0) return false;
    }
    return true;
  }

  static std::string row_name(const model::Parameter& parameter) {
    return parameter.name.empty() ? fmt::format("(unnamed, size {})", parameter.span.elements)
                                  : std::string(parameter.name.text());
  }

  using Parameter = model::Parameter;

  void follow_step(const recording::ReadEvent& event) {
    if (event.kind != recording::ReadEvent::Kind::CallInto) return;
    const Where& where = event.call->where;
    if (!counts_passes_) step_ = where.step;
    // A pass begins with the first op of a module after a backward pass.
    if (counts_passes_ && where.phase == Phase::Forward && !where.site->module.empty())
      step_ = passes_;
  }

  void call_ended(const Call& call, model::Owner /*owner*/) {
    add_activation(call);
    if (call.memory.empty() || !run_.memory().is_whole()) return;
    for (const auto& [name, device] : run_.memory().devices())
      memory_.add(device.name.id(), name, step_, static_cast<double>(device.bytes));
  }

  void backward_began(const model::BackwardPass& pass) {
    if (counts_passes_) step_ = passes_++;
    for (const model::Loss& loss : pass.losses) {
      if (run_.training().stats_of(loss.call.arguments[0].tensor) == nullptr) continue;
      losses_.add(loss.call.where.site->id, loss.line(), step_, loss.value.value_or(HUGE_VAL));
    }
  }

  void gradient_arrived(Parameter& parameter, const TrainingEvent& /*seen*/, bool /*accumulated*/) {
    // An input that requires a gradient is a new tensor in each pass.
    if (parameter.name.empty() && parameter.optimizer == 0) return;
    if (parameter.optimizer == 0 && unheld_.size() < kMostUnheld)
      unheld_[parameter.serial] = parameter.name;
    add_gradient(parameter, step_);
  }

  void stepped(const TrainingEvent& step, std::span<const model::SteppedParameter> all) {
    if (!counts_passes_) step_ = step.at.where.step;
    for (const model::SteppedParameter& held : all) {
      const Parameter& parameter = *held.parameter;
      unheld_.erase(parameter.serial);
      if (parameter.use.op == nullptr) held_names_.insert(parameter.name.text());
      if (held.has_gradient())
        add_gradient(parameter, counts_passes_ ? std::max<int64_t>(passes_ - 1, 0) : step_);
    }
  }

  void update_measured(const TrainingEvent& event, Parameter* parameter) {
    // A tensor of zeros has no relative update.
    if (event.kind != TrainingEvent::Kind::Moved || parameter == nullptr || event.size == 0) return;
    updates_.add(parameter->serial, row_name(*parameter),
                 counts_passes_ ? step_ : event.at.where.step, event.moved / event.size);
  }

  void add_activation(const Call& call) {
    const Symbol module = call.where.site->module;
    if (call.depth > 0 || call.op->is(Op::kView | Op::kAllocation) ||
        call.where.phase != Phase::Forward || module.empty())
      return;
    const auto* result = std::ranges::find_if(call.results, [](const Value& value) {
      return value.kind == Value::Kind::Tensor && value.tensor.stats.summary &&
             model::is_floating_point(value.tensor);
    });
    if (result == call.results.end()) return;
    const stats::Summary& summary = *result->tensor.stats.summary;
    // -Inf alone is mostly a mask, and some devices cannot work out every norm.
    if (summary.nan > 0 || summary.posinf > 0)
      return activations_.add(module.id(), module.text(), step_, HUGE_VAL);
    if (!std::isnan(summary.norm))
      activations_.add(module.id(), module.text(), step_, summary.norm);
  }

  void add_gradient(const Parameter& parameter, int64_t step) {
    if (parameter.gradient_norm && !std::isnan(*parameter.gradient_norm))
      gradients_.add(parameter.serial, row_name(parameter), step, *parameter.gradient_norm);
  }

  model::Run& run_;
  bool counts_passes_;  // of backward, since the program's step never changes
  int64_t passes_ = 0;
  int64_t step_ = 0;
  std::set<std::string_view> held_names_;  // of those that no forward op uses
  std::map<uint64_t, Symbol> unheld_;      // by serial

  StepGrid losses_{/*keeps_last=*/false};
  StepGrid memory_{/*keeps_last=*/false};
  StepGrid activations_{/*keeps_last=*/true};
  StepGrid gradients_{/*keeps_last=*/true};
  StepGrid updates_{/*keeps_last=*/false};
};

}  // namespace simple_trace::page
