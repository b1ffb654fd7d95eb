#include <map>
#include <ranges>
#include <set>

#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kIdleTermPage = R"page(## idle_term

A term of the loss trains nothing.

In every pass, one of these happens, and gives a hint:

- a term that was computed from trained values is added to the loss after it has left the graph,
  through `detach()`, `.data`, `item()` or `no_grad()`, so it changes the printed loss and nothing
  else;
- a loss is computed but left out of the one that `backward()` gets, and the parameters that only it
  depends on get no gradient, although an optimizer holds them.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for x in torch.randn(12, 32, 6):
    optimizer.zero_grad()
    penalty = model[0].weight.data.abs().sum()
    ((model(x) - x[:, :4]).square().mean() + 0.01 * penalty).backward()
    optimizer.step()
```

### Corrected

```diff
-    penalty = model[0].weight.data.abs().sum()
+    penalty = model[0].weight.abs().sum()
```

### When it may be wrong

A term may be added only for the log, or be switched on later in training.
)page";

class IdleTerm final : public Rule {
 public:
  explicit IdleTerm(const Context& context) : Rule(context) {
    subscribe(events().passes_sampled, &IdleTerm::passes_sampled);
    subscribe(events().gradient_arrived, &IdleTerm::gradient_arrived);
    decide_after(kSymptomPatience, &IdleTerm::finish);
  }

 private:
  struct Cut {
    const Node* first = nullptr;  // op on values that had left the graph
    Symbol parameter{};           // that it took
  };
  struct Detached {
    std::unordered_map<const Node*, Cut> tensors;
    std::map<double, const Node*> numbers;  // from item()
  };
  struct Pending {
    Finding finding;
    Symbol untrained{};  // a gradient for it refutes the finding
  };

  void passes_sampled(const model::ForwardGraph& graph) {
    if (std::ranges::none_of(graph.nodes, &Node::is_loss)) return;
    Detached detached;
    std::unordered_map<const Node*, Symbol> untrained;  // a parameter that each result depends on
    for (const Node& node : graph.nodes) {
      if (node.result() == nullptr) {
        note_number(node, detached);
      } else if (!node.result()->in_graph) {
        note_detached(node, detached);
      } else {
        note_untrained(node, untrained);
      }
      if (node.is_loss) check_terms(node, detached);
      if (node.has(Fact::Loss) && !node.reaches_loss && untrained.contains(&node))
        add_left_out(node, untrained[&node]);
    }
  }

  [[nodiscard]] const model::Parameter* parameter_in(const Value& argument) const {
    return argument.tensor.is_parameter() ? training().parameter_of(argument.tensor) : nullptr;
  }

  static void note_number(const Node& node, Detached& detached) {
    const Node* maker = node.makers.empty() ? nullptr : node.makers[0];
    if (node.has(Fact::Syncs) && maker != nullptr && !maker->reaches_loss &&
        maker->result()->in_graph && !node.call.results.empty() &&
        node.call.results[0].kind == Value::Kind::Float)
      detached.numbers[node.call.results[0].real] = &node;
  }

  void note_detached(const Node& node, Detached& detached) const {
    if (!model::is_floating_point(*node.result()) || node.has(Fact::IgnoresValues)) return;
    for (size_t i = 0; i < node.makers.size(); ++i) {
      const Node* maker = node.makers[i];
      const model::Parameter* parameter = parameter_in(node.call.arguments[i]);
      if (const auto found = detached.tensors.find(maker); found != detached.tensors.end())
        detached.tensors.try_emplace(&node, found->second);
      if ((parameter != nullptr && parameter->gradients > 0) ||
          (maker != nullptr && maker->result()->in_graph))
        detached.tensors.try_emplace(&node, &node, node.call.arguments[i].tensor.parameter);
    }
  }

  void note_untrained(const Node& node, std::unordered_map<const Node*, Symbol>& untrained) const {
    for (size_t i = 0; i < node.makers.size(); ++i) {
      const model::Parameter* parameter = parameter_in(node.call.arguments[i]);
      if (const auto found = untrained.find(node.makers[i]); found != untrained.end())
        untrained.try_emplace(&node, found->second);
      if (parameter != nullptr && parameter->gradients == 0 && parameter->steps_held > 0 &&
          node.call.arguments[i].tensor.trainable && !parameter->name.empty())
        untrained.try_emplace(&node, parameter->name);
    }
  }

  // By a number, or by a tensor without a graph, as a loss scaler does.
  static bool scales(const Node& node) {
    const TensorInfo* factor = model::tensor_in(node.call.arguments, 1);
    return node.has(Fact::Mul, Fact::Div) && (factor == nullptr || !factor->in_graph);
  }

  // Goes back from the loss through sums and constant factors.
  void check_terms(const Node& loss, const Detached& detached) {
    std::set<const Node*> seen;
    for (std::vector<const Node*> sums{&loss}; !sums.empty();) {
      const Node& sum = *sums.back();
      sums.pop_back();
      const bool adds = sum.has(Fact::AddsScaled);
      if (sum.result()->elements() != 1 || !sum.result()->in_graph || !seen.insert(&sum).second ||
          !(adds || scales(sum)))
        continue;
      std::ranges::copy_if(sum.makers, std::back_inserter(sums), std::identity());
      // `term - term.detach()` keeps the gradient and drops the value.
      if (!adds || sum.has(Fact::Subtracts)) continue;
      for (size_t i = 0; i < std::min<size_t>(2, sum.makers.size()); ++i) {
        const Value& term = sum.call.arguments[i];
        if (term.tensor.in_graph) continue;
        if (const auto found = detached.tensors.find(sum.makers[i]);
            found != detached.tensors.end())
          add_detached(found->second, sum);
        if (term.kind == Value::Kind::Float && term.real != 0 &&
            detached.numbers.contains(term.real))
          add_detached({detached.numbers.at(term.real)}, sum);
      }
    }
  }

  void add_detached(const Cut& cut, const Node& sum) {
    const Call& call = cut.first->call;
    Finding finding = finding_at(
        false, "A term of the loss has no gradient, because its values have left the graph", call);
    add_related(finding, "added", sum.call);
    finding.add("measured", op_title(call) + " works on trained values without their graph");
    finding.add_parameter(cut.parameter);
    finding.add("fix", "Compute the term without detach(), .data, item() or no_grad().");
    pending_.try_emplace(sum.call.where.site->id, std::move(finding));
  }

  void add_left_out(const Node& loss, Symbol parameter) {
    // Several terms may depend on one head.
    if (std::ranges::count(pending_ | std::views::values, parameter, &Pending::untrained) > 0)
      return;
    Finding finding = finding_at(
        false,
        fmt::format(
            "{} does not learn, because this loss is left out of the one that backward() gets",
            parameter.text()),
        loss.call);
    add_related(finding, "backward", run().last_backward());
    finding.add("measured", op_title(loss.call) + " was computed, and no backward pass reached it");
    finding.add_parameter(parameter);
    finding.add("fix", "Add it to the loss, or else stop computing it.");
    pending_.try_emplace(loss.call.where.site->id, std::move(finding), parameter);
  }

  void gradient_arrived(model::Parameter& parameter, const TrainingEvent& /*seen*/,
                        bool /*accumulated*/) {
    if (!parameter.name.empty())
      std::erase_if(pending_,
                    [&](const auto& entry) { return entry.second.untrained == parameter.name; });
  }

  void finish() {
    for (auto& [site, pending] : std::exchange(pending_, {}))
      report_symptom(std::move(pending.finding));
  }

  std::map<uint32_t, Pending> pending_;  // by site
};

}  // namespace

extern constexpr RuleInfo kIdleTerm{.name = "idle_term",
                                    .page = kIdleTermPage,
                                    .needs = kNeedsTraining,
                                    .make = make<IdleTerm>,
                                    .prevents_learning = true};

}  // namespace simple_trace::rules
