#include <set>

#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kRandomWeightsPage = R"page(## random_weights

A restored model runs with weights that are still at their random start.

A layer runs with the weights that were drawn when it was made, and nothing ever trains them. That
is a hint if one of these also holds:

- `load_state_dict` has filled other weights of that model, as it does with `strict=False`;
- a weight of that name and size was trained earlier, and no training follows;
- `torch.load` has read a tensor of that shape, and nothing has used any of the tensors that it
  read.

In the last case it is a hint even if the weights are then trained, since they were meant to start
from the checkpoint.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
saved = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 4)).state_dict()
saved["body.weight"] = saved.pop("0.weight")
model = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 4))
model.load_state_dict(saved, strict=False)
print(model(torch.randn(8, 6)).mean().item())
```

### Corrected

```diff
+saved["0.weight"] = saved.pop("body.weight")
 model.load_state_dict(saved, strict=False)
```

### When it may be wrong

A random model may be a baseline, and a random layer may be meant to stay fixed. A new head that is
trained is not reported. The rule must see the model being made.
)page";

class RandomWeights final : public Rule {
 public:
  explicit RandomWeights(const Context& context) : Rule(context) {
    subscribe(events().layer_ran, &RandomWeights::layer_ran);
    subscribe(events().ran_forward, &RandomWeights::ran_forward);
    subscribe(events().gradient_arrived, &RandomWeights::gradient_arrived);
    decide_after(kPatience, &RandomWeights::finish);
  }

 private:
  static constexpr size_t kMostWeights = 10'000;

  // What torch.load has read, from one file or from several in a row.
  struct Checkpoint {
    Call reading;
    int64_t steps;  // at that time
    std::set<std::vector<int64_t>> shapes{};
    bool is_used = false;
  };
  // A weight that was still random when a layer first used it.
  struct Suspect {
    Symbol name;
    Call use;
    Call drawn;
    Call loading;                            // its op is null if nothing has been loaded
    std::shared_ptr<Checkpoint> checkpoint;  // that has just been read, and has its shape
    bool has_trained_twin;
    int64_t steps;  // at that time
    bool is_trained = false;
  };

  void ran_forward(const Call& call) {
    const std::string_view label = call.where.label.text();
    if (label == kReadingLabel) return note_reading(call);
    const TensorInfo* target = model::tensor_in(call.arguments, 0);
    if (label == kLoadingLabel && call.op->has(Fact::CopiesInto) && target != nullptr) {
      loading_.take_head_of(call);
      loaded_models_.insert(root_of(target->parameter));
    }
  }

  // It makes an empty tensor, and then points that at the data.
  void note_reading(const Call& call) {
    const TensorInfo* tensor = model::tensor_in(call.results, 0);
    if (tensor == nullptr || tensor->shape.size() < 2) return;
    if (!checkpoint_ || checkpoint_->is_used || checkpoint_->steps != training().steps()) {
      checkpoint_ = std::make_shared<Checkpoint>(call.head(), training().steps());
      read_.clear();
    }
    if (checkpoint_->shapes.size() < kMostWeights) checkpoint_->shapes.insert(tensor->shape);
    read_.set(*tensor, true);
  }

  void layer_ran(const model::Layer& layer) {
    const TensorInfo& weight = layer.weight;
    if (weight.parameter.empty() || (loading_.op == nullptr && !checkpoint_ && trained_.empty()))
      return;
    const model::Writer& writer = training().values().writer_of(weight.storage);
    if (!writer.is_random || indices_.find(weight.storage) != nullptr) return;
    if (suspects_.size() == kMostWeights)
      return run().coverage.skip(context().name, table_was_full(kMostWeights, "random weights"));
    indices_.set(weight, suspects_.size());
    const bool fits = checkpoint_ && checkpoint_->steps == training().steps() &&
                      checkpoint_->shapes.contains(weight.shape);
    // A copy of the initial weights is kept on purpose.
    const bool has_trained_twin = !writer.op->has(Fact::Clones) && trained_.contains(layer.key);
    suspects_.push_back({weight.parameter, layer.call.head(), writer.call_on(layer.call.thread),
                         loading_, fits ? checkpoint_ : nullptr, has_trained_twin,
                         training().steps()});
  }

  void gradient_arrived(model::Parameter& parameter, const TrainingEvent& /*seen*/,
                        bool /*accumulated*/) {
    if (parameter.gradients > 1) [[likely]]
      return;
    if (const size_t* index = indices_.find(parameter.span.storage))
      suspects_[*index].is_trained = true;
    empty_if_full(trained_, kMostWeights, "trained weights", run().coverage);
    trained_.insert(model::key_of(parameter.name, parameter.span));
  }

  void finish() {
    std::vector<Symbol> names;
    const Suspect* first = nullptr;
    std::pair<std::string_view, const Call*> why;
    for (const Suspect& suspect : suspects_) {
      const auto its_why = reason_against(suspect);
      if (its_why.second == nullptr) continue;
      if (first == nullptr) std::tie(first, why) = std::pair(&suspect, its_why);
      if (its_why.first == why.first) names.push_back(suspect.name);
    }
    if (first == nullptr) return;
    Finding finding = finding_at(false,
                                 fmt::format("{} still at the random start, although {}",
                                             parameters_then(names, "is", "are"), why.first),
                                 *why.second);
    if (why.second != &first->use) add_related(finding, "used", first->use);
    add_related(finding, "drawn", first->drawn);
    finding.add("measured", fmt::format("no op changed it between {} and {}",
                                        op_title(first->drawn), op_title(first->use)));
    add_parameters(finding, names);
    finding.add("fix",
                "Load the weights into this model with strict=True, after any initialisation, and "
                "mend the keys that it reports.");
    report(std::move(finding));
  }

  // With the call to blame, which is null if there is no reason.
  [[nodiscard]] std::pair<std::string_view, const Call*> reason_against(
      const Suspect& suspect) const {
    if (suspect.checkpoint && !suspect.checkpoint->is_used)
      return {"a checkpoint was read, none of whose tensors was used",
              &suspect.checkpoint->reading};
    if (suspect.is_trained) return {};
    if (suspect.loading.op != nullptr && loaded_models_.contains(root_of(suspect.name)))
      return {"the rest of the model was loaded", &suspect.loading};
    if (suspect.has_trained_twin && suspect.steps == training().steps() &&
        suspect.steps >= kTimesToReport)
      return {"another copy of the model was trained", &suspect.use};
    return {};
  }

  std::vector<Suspect> suspects_;
  model::StorageSlot<size_t> indices_{run().storages};  // into suspects_
  std::set<model::WeightKey> trained_;
  Call loading_;  // the latest
  std::set<std::string_view> loaded_models_;
  std::shared_ptr<Checkpoint> checkpoint_;  // the latest
  // Its tensors. No op has made them, so the first that computes with one finds it new.
  model::StorageSlot<bool> read_{run().storages,
                                 {.on_release = [this](bool&, const TensorInfo* argument) {
                                   checkpoint_->is_used |= argument != nullptr;
                                   return false;
                                 }}};
};

}  // namespace

extern constexpr RuleInfo kRandomWeights{.name = "random_weights",
                                         .page = kRandomWeightsPage,
                                         .needs = kNeedsTraining,
                                         .make = make<RandomWeights>};

}  // namespace simple_trace::rules
