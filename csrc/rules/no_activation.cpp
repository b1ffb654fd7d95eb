#include <unordered_set>

#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kNoActivationPage = R"page(## no_activation

A stack of layers has no activation, and so is one linear map.

The model's data passes through two or more linear layers or convolutions with no activation between
them, none of them narrows it, and the loss has stalled above half of its first value. The stack can
learn no more than a single layer could. The finding is a hint.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for x in torch.randn(60, 32, 2):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), (x.prod(1) > 0).long()).backward()
    optimizer.step()
```

### Corrected

```diff
-model = nn.Sequential(nn.Linear(2, 32), nn.Linear(32, 2))
+model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
```

### When it may be wrong

The model may be linear on purpose. A low-rank pair is not reported, and nor are two linear layers
in a model that has an activation elsewhere.
)page";

class NoActivation final : public Rule {
 public:
  explicit NoActivation(const Context& context) : Rule(context) {
    subscribe(events().passes_sampled, &NoActivation::passes_sampled);
    decide_after(kLongPatience, &NoActivation::finish);
  }

 private:
  struct Stack {
    Call second;  // layer
    std::vector<Symbol> weights;
    uint64_t optimizer;
  };

  void passes_sampled(const model::ForwardGraph& graph) {
    std::vector<const Node*> layers;
    std::unordered_set<const Node*> linear;  // in the first layer's result
    for (const Node& node : graph.nodes) {
      if (node.is_loss) break;
      if (!node.reaches_loss) continue;
      const bool is_linear = std::ranges::all_of(node.makers, [&](const Node* maker) {
        return maker == nullptr || !maker->result()->in_graph || linear.contains(maker);
      });
      if (model::takes_parameter(node.call) && !node.has(Fact::BatchNorm)) {
        const TensorInfo* weight = model::tensor_in(node.call.arguments, 1);
        if (!is_linear || !node.has(Fact::Layer) || node.has(Fact::Recurrent) ||
            weight == nullptr || !weight->trainable || weight->shape.size() < 2 ||
            (!layers.empty() && !linear.contains(node.makers[0])))
          return;
        layers.push_back(&node);
        linear.insert(&node);
      } else if (is_linear && !layers.empty() &&
                 (node.is_dropout() ||
                  node.has(Fact::BatchNorm, Fact::Totals, Fact::Pools, Fact::AddsScaled) ||
                  model::only_copies(*node.call.op))) {
        linear.insert(&node);
      }
    }
    if (layers.size() < 2) return;
    const auto weight_of = [](const Node* layer) -> auto& {
      return layer->call.arguments[1].tensor;
    };
    const int64_t rank =
        std::min(weight_of(layers.front()).shape[1], weight_of(layers.back()).shape[0]);
    const model::Parameter* last = training().parameter_of(weight_of(layers.back()));
    if (last == nullptr || std::ranges::any_of(layers, [&](const Node* layer) {
          return weight_of(layer).shape[0] < rank;
        }))
      return;
    stack_ = {layers[1]->call.head(), {}, last->optimizer};
    for (const Node* layer : layers) stack_->weights.push_back(weight_of(layer).parameter);
  }

  void finish() {
    const auto stack = std::exchange(stack_, {});
    if (!stack) return;
    const model::LossCurve loss = run().progress().of(stack->optimizer);
    if (!loss.has_stalled() || loss.has_fallen_by(0.5)) return;
    Finding finding =
        finding_at(false,
                   fmt::format("{} linear layers follow each other with no activation between them",
                               stack->weights.size()),
                   stack->second);
    finding.add("measured", loss.text());
    add_parameters(finding, stack->weights);
    finding.add("fix", "Put an activation such as ReLU after each layer but the last.");
    report_symptom(std::move(finding));
  }

  std::optional<Stack> stack_;
};

}  // namespace

extern constexpr RuleInfo kNoActivation{.name = "no_activation",
                                        .page = kNoActivationPage,
                                        .needs = kNeedsTraining,
                                        .make = make<NoActivation>};

}  // namespace simple_trace::rules
