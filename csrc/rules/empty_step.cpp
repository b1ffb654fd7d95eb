#include <map>

#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kEmptyStepPage = R"page(## empty_step

An optimizer steps without any gradient to follow.

An optimizer makes ten steps, and none of its parameters has ever had a gradient other than zero.
Either `backward()` is never called, or the loss does not vary with the weights. The hint is left
out if another rule has named the cause.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for x in torch.randn(12, 32, 6):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
    optimizer.step()
```

### Corrected

```diff
+    loss.backward()
     optimizer.step()
```

### When it may be wrong

The gradients may begin after more than 100 steps. An optimizer that moves the weights without
gradients, as a zeroth-order method does, is not reported.
)page";

class EmptyStep final : public Rule {
 public:
  explicit EmptyStep(const Context& context) : Rule(context) {
    subscribe(events().stepped, &EmptyStep::stepped);
    subscribe(events().finished, &EmptyStep::finish);
  }

 private:
  struct Optimizer {
    bool has_worked = false;
    bool gets_zeros = false;
    uint64_t changes = 0;  // to its parameters, up to its latest step
    Call step{};
    Call backward{};
    std::vector<Symbol> names{};
  };

  void stepped(const TrainingEvent& step, std::span<const model::SteppedParameter> all) {
    empty_if_full(optimizers_, model::kMostOptimizers, "optimizers", run().coverage);
    Optimizer& optimizer = optimizers_[step.updater];
    if (optimizer.has_worked) [[likely]]
      return;
    const int64_t steps = run().progress().of(step.updater).steps;
    uint64_t changes = 0;
    optimizer.names.clear();
    for (const auto& [parameter, seen] : all) {
      const bool has_gradient = seen.has(TrainingEvent::kHasGradient);
      optimizer.has_worked |=
          parameter->has_had_gradient || (has_gradient && parameter->gradient_norm != 0);
      optimizer.gets_zeros |= has_gradient && parameter->gradients > 0;
      changes += parameter->changes;
      if (parameter->use.op != nullptr) optimizer.names.push_back(parameter->name);
    }
    // Weight decay moves a parameter whose gradient is zero, but not one that has none.
    optimizer.has_worked |=
        std::exchange(optimizer.changes, changes) != changes && steps > 1 && !optimizer.gets_zeros;
    optimizer.step = step.at;
    optimizer.backward = run().last_backward();
    if (steps == kSymptomPatience) finish();
  }

  void finish() {
    for (const auto& [number, optimizer] : optimizers_) {
      const int64_t steps = run().progress().of(number).steps;
      if (optimizer.has_worked || steps < kTimesToReport || optimizer.names.empty()) continue;
      const bool lacks_backward = optimizer.backward.op == nullptr;
      Finding finding = finding_at(
          false,
          fmt::format("{} not learn, because {}", parameters_then(optimizer.names, "does", "do"),
                      optimizer.gets_zeros ? "every gradient is zero"
                      : lacks_backward
                          ? "backward() is never called"
                          : "no backward pass reaches any of the optimizer's parameters"),
          optimizer.step);
      add_related(finding, "backward", optimizer.backward);
      finding.add("measured", fmt::format("{} steps had no gradient to follow", steps));
      add_parameters(finding, optimizer.names);
      finding.add("fix",
                  optimizer.gets_zeros
                      ? "Look for a mask, a factor or a clamp that makes the loss a constant."
                      : "Call backward() on the loss of this model before step().");
      report_symptom(std::move(finding));
    }
  }

  std::map<uint64_t, Optimizer> optimizers_;
};

}  // namespace

extern constexpr RuleInfo kEmptyStep{.name = "empty_step",
                                     .page = kEmptyStepPage,
                                     .needs = kNeedsTraining,
                                     .make = make<EmptyStep>,
                                     .prevents_learning = true};

}  // namespace simple_trace::rules
