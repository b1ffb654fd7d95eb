#include <cmath>
#include <map>

#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kDeadLayerPage = R"page(## dead_layer

An activation passes no gradient, because it is all zeros or saturated.

A ReLU that follows a trainable layer gives only zeros for ten steps in a row, so that layer and
those before it cannot learn. The same goes for a sigmoid or a tanh whose results nearly all lie at
its limits while the loss has not halved. The hint is left out if another rule has named the cause.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 4))
nn.init.constant_(model[0].bias, -10)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for x in torch.randn(30, 32, 6):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
    optimizer.step()
```

### Corrected

```diff
-nn.init.constant_(model[0].bias, -10)
```

### When it may be wrong

A layer may come back to life after more than 100 steps. A satisfied hinge and an expert that gets
no tokens are not reported. Nor is a layer of which only most units are dead, for which there is
`dead_relu_report`.
)page";

class DeadLayer final : public Rule {
 public:
  explicit DeadLayer(const Context& context) : Rule(context) {
    subscribe(events().layer_ran, &DeadLayer::layer_ran);
    subscribe(events().ran_forward.of(Fact::Relu, Fact::Sigmoid, Fact::Tanh, Fact::ChannelsFirst,
                                      Fact::NormalisesUnits, Fact::Pools),
              &DeadLayer::ran_forward);
    subscribe(events().stepped, &DeadLayer::stepped);
    subscribe(events().finished, &DeadLayer::finish);
  }

 private:
  static constexpr size_t kMostLayers = 50'000;
  static constexpr double kFlatSlope = 0.02;  // as a share of the activation's steepest

  // An activation that has been dead ever since this call.
  struct Dead {
    Call since;
    Symbol weight;
    stats::Summary input;
    int64_t steps = 0;
    int64_t latest_step = -1;
  };

  void layer_ran(const model::Layer& layer) {
    const TensorInfo* result = model::tensor_in(layer.call.results, 0);
    const bool learns = result != nullptr && result->in_graph && layer.weight.trainable;
    latest_ = {layer.call.where.site, layer.weight.parameter, learns ? result->storage : 0};
  }

  void ran_forward(const Call& call) {
    const Op& op = *call.op;
    const bool is_activation = op.has(Fact::Relu, Fact::Sigmoid, Fact::Tanh);
    const TensorInfo* input = model::tensor_in(call.arguments, 0);
    const TensorInfo* result = model::tensor_in(call.results, 0);
    if (input == nullptr || result == nullptr || input->storage != latest_.storage) return;
    latest_.storage = is_activation ? 0 : result->storage;
    const stats::Summary* stats = training().stats_of(*result);
    if (!is_activation || stats == nullptr || !stats->all_finite()) return;
    const std::pair place(latest_.site->id, latest_.weight.id());
    if (!is_dead(op, *stats, result->elements())) return void(dead_.erase(place));
    const stats::Summary* before = training().stats_of(*input);
    empty_if_full(dead_, kMostLayers, "dead layers", run().coverage);
    Dead& dead =
        dead_.try_emplace(place, call.head(), latest_.weight, *(before != nullptr ? before : stats))
            .first->second;
    if (std::exchange(dead.latest_step, training().steps()) != training().steps() &&
        ++dead.steps == kPatience)
      finish();
  }

  static bool is_dead(const Op& activation, const stats::Summary& results, double elements) {
    if (activation.has(Fact::Relu)) return results.max == 0;
    const double mean_square = std::pow(stats::Moments::of(results, elements).root_mean_square, 2);
    // The slope of a sigmoid is y - y * y, and that of a tanh is 1 - y * y.
    const double mean_slope =
        activation.has(Fact::Sigmoid) ? 4 * (results.mean - mean_square) : 1 - mean_square;
    return mean_slope < kFlatSlope;
  }

  void stepped(const TrainingEvent& step, std::span<const model::SteppedParameter> /*all*/) {
    optimizer_ = step.updater;
  }

  void finish() {
    // A classifier that has become sure of its answers is saturated too.
    const bool has_learnt = run().progress().of(optimizer_).has_fallen_by(0.5);
    const Dead* first = nullptr;
    std::vector<Symbol> names;
    for (const auto& [place, dead] : dead_) {
      if (dead.steps < kTimesToReport || (has_learnt && !dead.since.op->has(Fact::Relu))) continue;
      names.push_back(dead.weight);
      if (first != nullptr && first->since.index < dead.since.index) continue;
      first = &dead;
      std::swap(names.front(), names.back());
    }
    if (first == nullptr) return;
    const bool is_relu = first->since.op->has(Fact::Relu);
    Finding finding = finding_at(
        false,
        fmt::format("{} not learn, because the {} that follows {}",
                    parameters_then(names, "does", "do"), plain_name(first->since.op->name.text()),
                    is_relu ? "gives only zeros" : "is saturated"),
        first->since);
    finding.add("measured",
                fmt::format("it stayed so for {} steps; its input began between {:.3g} and {:.3g}",
                            first->steps, first->input.min, first->input.max));
    add_parameters(finding, names);
    finding.add("fix",
                "Remove an activation on the model's output. For a hidden one, normalise the data, "
                "and lower the learning rate or the initial weights.");
    report_symptom(std::move(finding));
  }

  struct {
    const Site* site = nullptr;
    Symbol weight{};
    uint64_t storage = 0;  // of its result, or of what a norm or a pool has made of that
  } latest_;
  std::map<std::pair<uint32_t, uint32_t>, Dead> dead_;  // by the layer's site and weight
  uint64_t optimizer_ = 0;                              // the latest to step
};

}  // namespace

extern constexpr RuleInfo kDeadLayer{.name = "dead_layer",
                                     .page = kDeadLayerPage,
                                     .needs = kNeedsTraining,
                                     .make = make<DeadLayer>,
                                     .prevents_learning = true};

}  // namespace simple_trace::rules
