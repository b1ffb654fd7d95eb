#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kEqualUnitsPage = R"page(## equal_units

The units of a layer start equal, and so stay equal.

A layer's weights and bias start as constants, and its result reaches nothing but another such
layer, through ops that treat all units alike. Every unit then gets the same gradient, so the layer
learns no more than one unit would. The finding is a hint, at the line that set the weights.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 32), nn.Sigmoid(), nn.Linear(32, 4))
for parameter in model.parameters():
    nn.init.zeros_(parameter)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for x in torch.randn(30, 32, 6):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
    optimizer.step()
```

### Corrected

```diff
-for parameter in model.parameters():
-    nn.init.zeros_(parameter)
```

### When it may be wrong

Noise that an optimizer adds would set the units apart. One constant layer next to a random one, as
in an adapter or a residual branch, is not reported.
)page";

class EqualUnits final : public Rule {
 public:
  explicit EqualUnits(const Context& context) : Rule(context) {
    subscribe(events().passes_sampled, &EqualUnits::passes_sampled);
  }

 private:
  void passes_sampled(const model::ForwardGraph& graph) {
    std::vector<Symbol> names;
    const model::Parameter* first = nullptr;
    for (const Node& node : graph.nodes) {
      const model::Parameter* weight = node.reaches_loss ? constant_weight_of(node) : nullptr;
      if (weight == nullptr || units_of(node) < 2 || std::ranges::count(names, weight->name) > 0 ||
          !feeds_only_constants(node))
        continue;
      names.push_back(weight->name);
      if (first == nullptr) first = weight;
    }
    if (first == nullptr) return;
    const bool knows_line = first->initialiser.op != nullptr;
    Finding finding =
        finding_at(false,
                   fmt::format("{} as a constant, so the units stay copies of each other",
                               parameters_then(names, "starts", "start")),
                   knows_line ? first->initialiser.call_on(first->use.thread) : first->use);
    if (knows_line) add_related(finding, "used", first->use);
    finding.add("measured",
                "all its elements were equal, and so were those of the layer that it feeds");
    add_parameters(finding, names);
    finding.add("fix", "Start the weights with random values, as torch's layers do by default.");
    report(std::move(finding));
  }

  // Null unless it is a layer whose parameters all began as constants.
  [[nodiscard]] const model::Parameter* constant_weight_of(const Node& node) const {
    const model::Parameter* weight = nullptr;
    if (!node.has(Fact::Layer)) return nullptr;
    for (const Value& argument : node.call.arguments) {
      if (!model::has_storage(argument) || !argument.tensor.is_parameter()) continue;
      const model::Parameter* parameter = training().parameter_of(argument.tensor);
      if (parameter == nullptr || !parameter->began_constant || parameter->use.op == nullptr)
        return nullptr;
      if (weight == nullptr) weight = parameter;
    }
    return weight;
  }

  static int64_t units_of(const Node& layer) {
    const std::vector<int64_t>& shape = layer.result()->shape;
    if (shape.size() < 2) return 0;
    return layer.has(Fact::Convolution) ? shape[1] : shape.back();
  }

  [[nodiscard]] bool feeds_only_constants(const Node& node) const {
    bool feeds_any = false;
    for (const Node* user : node.users) {
      if (!user->reaches_loss) continue;
      const bool treats_units_alike = user->is_unary() || user->has(Fact::Pools);
      if (!(treats_units_alike ? feeds_only_constants(*user)
                               : constant_weight_of(*user) != nullptr))
        return false;
      feeds_any = true;
    }
    return feeds_any;
  }
};

}  // namespace

extern constexpr RuleInfo kEqualUnits{.name = "equal_units",
                                      .page = kEqualUnitsPage,
                                      .needs = kNeedsTraining,
                                      .make = make<EqualUnits>,
                                      .prevents_learning = true};

}  // namespace simple_trace::rules
