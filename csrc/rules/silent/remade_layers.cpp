// A part of not_updated: a model makes a layer anew in each pass, so no optimizer ever holds it.

#include <spdlog/fmt/fmt.h>

#include <set>

#include "rules/silent/rule.h"

namespace simple_trace::analysis::silent {
namespace {

constexpr size_t kMostNames = 50'000;

class RemadeLayers final : public Rule {
 public:
  using Rule::Rule;

  void gradient_arrived(model::Parameter& parameter, const TrainingEvent& /*seen*/,
                        bool /*accumulated*/) override {
    if (parameter.gradients != 1 || parameter.name.empty() || parameter.use.op == nullptr) return;
    if (!lives_.contains(parameter.name.id()) &&
        !has_room(lives_.size(), kMostNames, "parameter names", run().coverage)) {
      return;
    }
    Lives& lives = lives_[parameter.name.id()];
    if (std::exchange(lives.steps, training().steps()) == training().steps()) return;
    if (lives.count++ == 0) in_order_.push_back(parameter.name);
    lives.use.take_head_of(parameter.use);
    if (lives.count == kPatience) finish();
  }

  // A copy of a model for each task, or FSDP's gathered weights, have the names of trained ones.
  void stepped(const TrainingEvent& /*step*/, std::span<const model::Held> all) override {
    for (const model::Held& held : all) {
      const auto found = lives_.find(held.parameter->name.id());
      if (found != lives_.end()) found->second.is_excused = true;
      if (held.parameter->gradients == 1) trained_models_.insert(root_of(held.parameter->name));
    }
  }

  void finish() override {
    std::vector<Symbol> names;
    const Lives* first = nullptr;
    for (const Symbol name : in_order_) {
      Lives& lives = lives_[name.id()];
      if (lives.count < kTimesToBelieve || !trained_models_.contains(root_of(name)) ||
          std::exchange(lives.is_excused, true))
        continue;
      names.push_back(name);
      if (first == nullptr) first = &lives;
    }
    if (first == nullptr) return;
    Finding finding =
        finding_at("not_updated", false,
                   parameters_then(names, "does not learn, because it is made anew in each pass",
                                   "do not learn, because they are made anew in each pass"),
                   first->use);
    finding.add("measured",
                fmt::format("{} steps each gave a gradient to a new tensor of that name, "
                            "and no optimizer held one",
                            first->count));
    add_parameters(finding, names);
    finding.add("fix", "Make the layer once, in __init__ and before the optimizer.");
    run().report(std::move(finding));
  }

 private:
  // Of the tensors that have had one name.
  struct Lives {
    int count = 0;
    int64_t steps = -1;  // when the latest got its first gradient
    Call use;
    bool is_excused = false;
  };

  std::unordered_map<uint32_t, Lives> lives_;
  std::vector<Symbol> in_order_;
  std::set<std::string_view> trained_models_;
};

}  // namespace

std::unique_ptr<Rule> make_remade_layers(Run& run) {
  return std::make_unique<RemadeLayers>(run);
}

}  // namespace simple_trace::analysis::silent
