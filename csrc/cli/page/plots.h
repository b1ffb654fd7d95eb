#pragma once

#include <set>

#include "model/run.h"
#include "page/step_grid.h"

namespace simple_trace::page {

// What the page plots by step for one recording.
class Plots : public model::Subscriber {
 public:
  explicit Plots(model::Run& run);

  [[nodiscard]] nlohmann::ordered_json json();  // call it once, at the end

 private:
  using Parameter = model::Parameter;

  void follow_step(const recording::ReadEvent& event);
  void call_ended(const Call& call, model::Owner owner);
  void backward_began(const model::BackwardPass& pass);
  void gradient_arrived(Parameter& parameter, const TrainingEvent& seen, bool accumulated);
  void stepped(const TrainingEvent& step, std::span<const model::SteppedParameter> all);
  void update_measured(const TrainingEvent& event, Parameter* parameter);
  void add_activation(const Call& call);
  void add_gradient(const Parameter& parameter, int64_t step);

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
