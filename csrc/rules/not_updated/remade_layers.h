#pragma once

#include <set>

#include "check/rule.h"

namespace simple_trace::rules {

// A model makes a layer anew in each pass, so no optimizer ever holds it.
class RemadeLayers final : public Rule {
 public:
  explicit RemadeLayers(const Context& context) : Rule(context) {
    subscribe(events().gradient_arrived, &RemadeLayers::gradient_arrived);
    subscribe(events().stepped, &RemadeLayers::stepped);
    subscribe(events().finished, &RemadeLayers::finish);
  }

 private:
  static constexpr size_t kMostNames = 50'000;

  void gradient_arrived(model::Parameter& parameter, const TrainingEvent& /*seen*/,
                        bool /*accumulated*/) {
    if (parameter.gradients != 1 || parameter.name.empty() || parameter.use.op == nullptr) return;
    if (!histories_.contains(parameter.name.id()) &&
        !has_room(histories_.size(), kMostNames, "parameter names", run().coverage)) {
      return;
    }
    History& history = histories_[parameter.name.id()];
    if (std::exchange(history.steps, training().steps()) == training().steps()) return;
    if (history.count++ == 0) in_order_.push_back(parameter.name);
    history.use.take_head_of(parameter.use);
    if (history.count == kPatience) finish();
  }

  // A copy of a model for each task, or FSDP's gathered weights, have the names of trained ones.
  void stepped(const TrainingEvent& /*step*/, std::span<const model::SteppedParameter> all) {
    for (const model::SteppedParameter& held : all) {
      const auto found = histories_.find(held.parameter->name.id());
      if (found != histories_.end()) found->second.is_excused = true;
      if (held.parameter->gradients == 1) trained_models_.insert(root_of(held.parameter->name));
    }
  }

  void finish() {
    std::vector<Symbol> names;
    const History* first = nullptr;
    for (const Symbol name : in_order_) {
      History& history = histories_[name.id()];
      if (history.count < kTimesToReport || !trained_models_.contains(root_of(name)) ||
          std::exchange(history.is_excused, true))
        continue;
      names.push_back(name);
      if (first == nullptr) first = &history;
    }
    if (first == nullptr) return;
    Finding finding =
        finding_at(false,
                   parameters_then(names, "does not learn, because it is made anew in each pass",
                                   "do not learn, because they are made anew in each pass"),
                   first->use);
    finding.add("measured",
                fmt::format("{} steps each gave a gradient to a new tensor of that name, "
                            "and no optimizer held one",
                            first->count));
    add_parameters(finding, names);
    finding.add("fix", "Make the layer once, in __init__ and before the optimizer.");
    report(std::move(finding));
  }

  // Of the tensors that have had one name.
  struct History {
    int count = 0;
    int64_t steps = -1;  // when the latest got its first gradient
    Call use;
    bool is_excused = false;
  };

  std::unordered_map<uint32_t, History> histories_;
  std::vector<Symbol> in_order_;
  std::set<std::string_view> trained_models_;
};

}  // namespace simple_trace::rules
