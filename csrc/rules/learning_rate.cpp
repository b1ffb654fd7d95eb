#include <cmath>
#include <map>

#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kLearningRatePage = R"page(## learning_rate

The learning rate is far too high, or far too low.

The rule compares each step with the size of the weight matrices that it moves. After 20 steps or
more, each of these is a hint:

- one step has moved at least half of the matrices by more than their own size, and the loss is
  still above a quarter of its first value;
- all the steps together have moved no matrix of a fresh model by 1% of its size, the loss has
  stalled for 50 steps, and the rate is not rising;
- a scheduler has kept the rate below a thousandth of its peak for most of the steps, as when it is
  stepped after each batch and was meant for epochs.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=1)
for x in torch.randn(30, 32, 6):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
    optimizer.step()
```

### Corrected

```diff
-optimizer = torch.optim.Adam(model.parameters(), lr=1)
+optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
```

### When it may be wrong

Weights that start very small may rightly grow fast, and a short test of a long job may not learn
yet. Biases and weights that start as a constant are left out, and a model with a single matrix may
take large steps.
)page";

class LearningRate final : public Rule {
 public:
  explicit LearningRate(const Context& context) : Rule(context) {
    subscribe(events().update_measured, &LearningRate::update_measured);
    subscribe(events().stepped, &LearningRate::stepped);
    subscribe(events().finished, &LearningRate::finish);
  }

 private:
  static constexpr int kFewestSteps = 20;
  static constexpr double kSmallTotal = 0.01;
  static constexpr double kCollapsed = 1e-3;  // as a share of the highest rate

  // Steps are relative to its size before each.
  struct Weight {
    Symbol name;
    bool began_random;
    double largest_step = 0;
    double all_steps = 0;
  };
  struct Optimizer {
    std::map<uint64_t, Weight> weights{};  // by serial
    Call step{};                           // the one that moved a weight the furthest
    double largest_step = 0;
    double rate = 0;  // the highest among its groups
    double highest_rate = 0;
    bool rate_rises = false;
    int64_t collapsed_steps = 0;
  };

  void update_measured(const TrainingEvent& update, model::Parameter* parameter) {
    const std::optional<double> step = model::relative_step(update, parameter);
    if (!step || parameter->steps_held > kLongPatience) return;
    Optimizer& optimizer = optimizer_numbered(parameter->optimizer);
    Weight& weight =
        optimizer.weights
            .try_emplace(parameter->serial, parameter->name, parameter->initialiser.is_random)
            .first->second;
    weight.all_steps += *step;
    weight.largest_step = std::max(weight.largest_step, *step);
    if (!(*step > optimizer.largest_step)) return;
    optimizer.largest_step = *step;
    optimizer.step.take_head_of(update.at);
  }

  Optimizer& optimizer_numbered(uint64_t number) {
    empty_if_full(optimizers_, model::kMostOptimizers, "optimizers", run().coverage);
    return optimizers_[number];
  }

  void stepped(const TrainingEvent& step, std::span<const model::SteppedParameter> all) {
    const model::LossCurve loss = run().progress().of(step.updater);
    if (loss.steps > kLongPatience) return;
    Optimizer& optimizer = optimizer_numbered(step.updater);
    double rate = 0;
    for (const model::SteppedParameter& held : all) rate = std::fmax(rate, held.seen.rate);
    optimizer.rate_rises = std::exchange(optimizer.rate, rate) < rate && loss.steps > 1;
    optimizer.highest_rate = std::max(optimizer.highest_rate, rate);
    // A rate of 0 is not_updated's to report.
    const bool is_collapsed = rate > 0 && rate < kCollapsed * optimizer.highest_rate;
    optimizer.collapsed_steps = is_collapsed ? optimizer.collapsed_steps + 1 : 0;
    if (loss.steps == kPatience) check_high(optimizer, loss);
    if (loss.steps < kLongPatience) return;
    check_low(optimizer, loss);
    optimizers_.erase(step.updater);
  }

  void finish() {
    for (const auto& [number, optimizer] : optimizers_) {
      const model::LossCurve loss = run().progress().of(number);
      if (loss.steps < kFewestSteps || loss.steps > kLongPatience) continue;
      if (loss.steps < kPatience) check_high(optimizer, loss);
      check_low(optimizer, loss);
    }
  }

  template <class Test>
  static std::vector<Symbol> names_of(const Optimizer& optimizer, const Test& test) {
    std::vector<Symbol> names;
    for (const auto& [serial, weight] : optimizer.weights) {
      if (test(weight)) names.push_back(weight.name);
    }
    return names;
  }

  void check_high(const Optimizer& optimizer, const model::LossCurve& loss) {
    const auto names =
        names_of(optimizer, [](const Weight& weight) { return weight.largest_step > 1; });
    if (optimizer.weights.size() < 2 || 2 * names.size() < optimizer.weights.size() ||
        loss.has_fallen_by(0.75))
      return;
    report_rate(optimizer, loss, names,
                fmt::format("is too high: one step moves weights by up to {:.2g} times their size",
                            optimizer.largest_step),
                "Lower the rate by a factor of ten or more. With SGD, also normalise the targets.");
  }

  void check_low(const Optimizer& optimizer, const model::LossCurve& loss) {
    if (optimizer.step.op == nullptr) return;
    if (2 * optimizer.collapsed_steps > loss.steps) {
      return report_rate(
          optimizer, loss, {},
          fmt::format("fell to almost nothing after {} steps, and is now {:.2g}",
                      loss.steps - optimizer.collapsed_steps, optimizer.rate),
          "Step the scheduler as often as its settings assume, which is once an epoch for most.");
    }
    const auto names = names_of(optimizer, [](const Weight& weight) {
      return weight.began_random && weight.all_steps < kSmallTotal;
    });
    if (names.size() < optimizer.weights.size() || optimizer.rate_rises || optimizer.rate == 0 ||
        !loss.has_stalled() || loss.has_fallen_by(0.1))
      return;
    report_rate(optimizer, loss, names,
                "is too low: all the steps together have moved no weight by 1%",
                "Raise the rate by a factor of ten or more, or use Adam.");
  }

  void report_rate(const Optimizer& optimizer, const model::LossCurve& loss,
                   std::span<const Symbol> names, std::string_view what, std::string_view fix) {
    Finding finding = finding_at(false, fmt::format("The learning rate {}", what), optimizer.step);
    finding.add("measured",
                fmt::format("at a rate of up to {:.3g}, {}", optimizer.highest_rate, loss.text()));
    add_parameters(finding, names);
    finding.add("fix", fix);
    report_symptom(std::move(finding));
  }

  std::map<uint64_t, Optimizer> optimizers_;  // until they have made kLongPatience steps
};

}  // namespace

extern constexpr RuleInfo kLearningRate{.name = "learning_rate",
                                        .page = kLearningRatePage,
                                        .needs = kNeedsTraining,
                                        .make = make<LearningRate>,
                                        .prevents_learning = true};

}  // namespace simple_trace::rules
