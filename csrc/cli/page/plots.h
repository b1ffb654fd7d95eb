#pragma once

#include "model/memory_usage.h"
#include "model/training.h"
#include "page/step_grid.h"
#include "recording/read/reader.h"

namespace simple_trace::page {

// What the page plots by step for one recording.
class Plots final : public model::TrainingObserver {
 public:
  explicit Plots(const recording::Reader& reader);
  Plots(const Plots&) = delete;
  Plots& operator=(const Plots&) = delete;

  void add(const recording::ReadEvent& event);
  [[nodiscard]] nlohmann::ordered_json json();  // call it once, at the end

 private:
  using Parameter = model::Parameter;

  void backward_begins(std::span<const model::Loss> losses) override;
  void gradient_arrived(Parameter& parameter, const TrainingEvent& seen, bool accumulated) override;
  void stepped(const TrainingEvent& step, std::span<const model::Held> all) override;
  void sighted(const TrainingEvent& training_event, Parameter* parameter) override;
  void add_activation(const Call& call);
  void add_memory(const Call& call);
  void add_gradient(const Parameter& parameter);

  Coverage coverage_;  // the page shows that of `check`, which has the same limits
  model::Training training_{coverage_};
  model::MemoryUsage usage_;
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
