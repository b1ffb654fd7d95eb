#include <set>

#include "check/rule.h"
#include "report/value_text.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kLossDomainPage = R"page(## loss_domain

A loss is given values for which it is not defined.

Such a loss raises nothing, but its value means nothing either, and training may push it down
without limit. Each of these gives a hint, in evaluation as in training:

- `nll_loss`, `kl_div` or `ctc_loss` is given a positive input, which no log-probability is;
- a target that should be a probability lies outside 0 to 1;
- a cross-entropy has a single class, so it is always 0.

In training, it is also a hint if a ReLU, a sigmoid, a softmax or a tanh gives a loss its logits,
because that limits how sure the model can become.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 4))
inputs, labels = torch.randn(8, 6), torch.randint(4, (8,))
print(nn.functional.nll_loss(model(inputs), labels).item())
```

### Corrected

```diff
-print(nn.functional.nll_loss(model(inputs), labels).item())
+print(nn.functional.cross_entropy(model(inputs), labels).item())
```

### When it may be wrong

`nll_loss` can serve to pick one element from each row, so it is not reported with
`reduction="none"`. Soft targets may be weighted on purpose.
)page";

class LossDomain final : public Rule {
 public:
  explicit LossDomain(const Context& context) : Rule(context) {
    subscribe(events().ran_forward.of(Fact::TakesLogProbabilities, Fact::CrossEntropy,
                                      Fact::TakesBinaryLogits),
              &LossDomain::ran_forward);
    subscribe(events().passes_sampled, &LossDomain::passes_sampled);
  }

 private:
  static constexpr double kRounding = 1e-2;  // enough for bfloat16

  void ran_forward(const Call& call) {
    const Op& op = *call.op;
    const TensorInfo* input = model::tensor_in(call.arguments, 0);
    const TensorInfo* target = model::tensor_in(call.arguments, 1);
    if (input == nullptr || target == nullptr || reported_.contains(call.where.site)) return;
    const stats::Summary* inputs = training().values().stats_around(*input);
    // A part of a larger tensor may be in range although the whole is not.
    const stats::Summary* targets = training().stats_of(*target);
    const bool may_pick = op.has(Fact::PicksLogProbabilities) && !call.is_set("reduction");
    if (op.has(Fact::TakesLogProbabilities) && !may_pick && inputs != nullptr &&
        inputs->max > kRounding) {
      const bool are_probabilities = inputs->min >= 0 && inputs->max <= 1;
      report_at(
          call,
          fmt::format("{} where it expects log-probabilities",
                      are_probabilities ? "probabilities" : "raw scores"),
          range_text("inputs", *inputs),
          are_probabilities ? "Use log_softmax in place of softmax." : "Apply log_softmax first.");
    } else if (model::is_floating_point(*target) && !call.is_set("log_target") &&
               targets != nullptr && (targets->min < -kRounding || targets->max > 1 + kRounding)) {
      report_at(call, "targets that are not probabilities", range_text("targets", *targets),
                "Scale the targets to lie between 0 and 1, or pass class indices as integers.");
    } else if (op.has(Fact::CrossEntropy) && input->shape.size() > 1 && input->shape[1] == 1 &&
               input->in_graph) {
      report_at(
          call, "a single class, so it is always 0",
          fmt::format("its input has the shape {}", shape_text(*input)),
          "Give the model one output for each class, or use binary_cross_entropy_with_logits.");
    }
  }

  void passes_sampled(const model::ForwardGraph& graph) {
    for (const Node& node : graph.nodes) {
      if (!node.reaches_loss ||
          !node.has(Fact::CrossEntropy, Fact::PicksLogProbabilities, Fact::TakesBinaryLogits))
        continue;
      const Node* source = node.source_of(0);
      if (node.has(Fact::PicksLogProbabilities))
        source =
            source != nullptr && source->has(Fact::LogSoftmax) ? source->source_of(0) : nullptr;
      if (source == nullptr || !source->stats ||
          !source->has(Fact::Relu, Fact::Sigmoid, Fact::Tanh, Fact::Softmax))
        continue;
      const std::string_view activation = plain_name(source->call.op->name.text());
      Finding finding = finding_at(false,
                                   fmt::format("{} is given the result of a {} as its logits",
                                               op_title(node.call), activation),
                                   source->call);
      add_related(finding, "loss", node.call);
      finding.add("measured", range_text("logits", *source->stats));
      finding.add("fix", fmt::format("Remove the {} after the last layer.", activation));
      report_symptom(std::move(finding));
    }
  }

  static std::string range_text(std::string_view what, const stats::Summary& stats) {
    return fmt::format("the {} lie between {:.3g} and {:.3g}", what, stats.min, stats.max);
  }

  void report_at(const Call& loss, std::string_view given, std::string_view measured,
                 std::string_view fix) {
    reported_.insert(loss.where.site);
    Finding finding = finding_at(false, fmt::format("{} is given {}", op_title(loss), given), loss);
    finding.add("measured", measured);
    finding.add("fix", fix);
    report(std::move(finding));
  }

  std::set<const Site*> reported_;
};

}  // namespace

extern constexpr RuleInfo kLossDomain{.name = "loss_domain",
                                      .page = kLossDomainPage,
                                      .needs = kNeedsTraining,
                                      .make = make<LossDomain>,
                                      .prevents_learning = true};

}  // namespace simple_trace::rules
