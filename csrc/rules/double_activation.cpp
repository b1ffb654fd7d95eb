#include <set>

#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kDoubleActivationPage = R"page(## double_activation

A loss that expects logits is given probabilities.

The result of a softmax reaches the input of a cross-entropy, or that of a sigmoid reaches a binary
cross-entropy with logits, through nothing but views, copies and casts. The loss applies the same
function again, which flattens the gradients and keeps the loss high. A `log_softmax` followed by
`nll_loss` counts as a cross-entropy. The finding is certain, unless the two are over different
classes or numpy has been given the values.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=1))
inputs, labels = torch.randn(8, 4), torch.randint(3, (8,))
nn.functional.cross_entropy(model(inputs), labels).backward()
```

### Corrected

```diff
-model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=1))
+model = nn.Linear(4, 3)
```

### When it may be wrong

A softmax over another dimension may be part of the model, and numpy may have changed the values
without running an op. The rule does not see inside a compiled graph.
)page";

class DoubleActivation final : public Rule {
 public:
  explicit DoubleActivation(const Context& context) : Rule(context) {
    subscribe(events().ran_forward, &DoubleActivation::ran_forward);
  }

 private:
  void ran_forward(const Call& call) {
    const Op& op = *call.op;
    if (marks_.empty() && parts_.elements == 0 && !op.has(Fact::Softmax, Fact::Sigmoid)) return;
    std::optional<Mark> mark;
    Mark* input = mark_on(model::tensor_in(call.arguments, op.has(Fact::CopiesInto) ? 1 : 0));
    if (op.has(Fact::Softmax, Fact::Sigmoid)) {
      mark = {std::make_shared<Call>(call.head()), classes_of(call)};
    } else if (input != nullptr && op.has(Fact::EndsConversion)) {
      input->may_have_changed = call.where.label.text() != kPrintingLabel;
    } else if (op.has(Fact::Joins)) {
      mark = mark_of_all(call);
    } else if (input != nullptr && (model::only_copies(op) || op.has(Fact::PicksSome))) {
      mark = *input;
    } else if (input != nullptr) {
      const bool is_softmax = input->activation->op->has(Fact::Softmax);
      if (input->is_logged ? op.has(Fact::PicksLogProbabilities)
                           : op.has(is_softmax ? Fact::CrossEntropy : Fact::TakesBinaryLogits))
        report_loss(*input, call);
      if (is_softmax && !input->is_logged && op.has(Fact::LogSoftmax))
        mark.emplace(*input).is_logged = true;
    }
    marks_.set_results(call, mark);
    note_part(call, op.has(Fact::CopiesInto) ? mark : std::nullopt);
  }

  struct Mark {
    std::shared_ptr<const Call> activation;
    int64_t classes = 0;            // over which a softmax was taken
    bool may_have_changed = false;  // through numpy
    bool is_logged = false;         // log_softmax has done the first half of a cross-entropy
  };

  // A recurrent model may fill its output a row at a time.
  void note_part(const Call& call, const std::optional<Mark>& mark) {
    const TensorInfo* part = model::tensor_in(call.results, 0);
    if (part == nullptr || call.op->is(Op::kView)) return;
    if (!mark || part->fills_storage) {
      const bool is_renewed =
          part->written || !model::ArgumentStorages(call).contains(part->storage);
      if (is_renewed && is_being_filled(*part)) parts_ = {};
      return;
    }
    if (!is_being_filled(*part)) parts_ = {run().storages.id_of(*part)};
    parts_.elements += part->elements();
    parts_.mark = *mark;
  }

  [[nodiscard]] bool is_being_filled(const TensorInfo& tensor) const {
    return parts_.elements > 0 && run().storages.has_id(tensor, parts_.storage);
  }

  Mark* mark_on(const TensorInfo* tensor) {
    if (tensor == nullptr) return nullptr;
    const bool is_filled =
        is_being_filled(*tensor) && tensor->fills_storage && tensor->elements() == parts_.elements;
    return is_filled ? &parts_.mark : marks_.find(tensor->storage);
  }

  static int64_t classes_of(const Call& softmax) {
    const auto dimension = model::dimension_of(softmax);
    return dimension ? softmax.arguments[0].tensor.shape[*dimension] : 0;
  }

  std::optional<Mark> mark_of_all(const Call& call) {
    std::optional<Mark> mark;
    for (const Value& argument : call.arguments) {
      if (argument.kind != Value::Kind::Tensor) continue;
      const Mark* one = mark_on(&argument.tensor);
      if (one == nullptr) return std::nullopt;
      mark = *one;
    }
    return mark;
  }

  void report_loss(const Mark& mark, const Call& loss) {
    const Call& activation = *mark.activation;
    const TensorInfo& input = loss.arguments[0].tensor;
    // One class's probability may be meant as each candidate's score.
    const bool has_other_classes = mark.classes != 0 && !input.shape.empty() &&
                                   input.shape[input.shape.size() > 1 ? 1 : 0] != mark.classes;
    if (!reported_.emplace(activation.where.site, loss.where.site).second) return;
    const std::string_view function = activation.op->has(Fact::Softmax) ? "softmax" : "sigmoid";
    Finding finding = finding_at(
        !has_other_classes && !mark.may_have_changed,
        fmt::format(
            "A {0} is applied twice: {1} is given its result, but the loss applies a {0} itself",
            function, op_title(loss)),
        loss);
    add_related(finding, function, activation);
    if (const stats::Summary* stats = training().stats_of(input);
        stats != nullptr && !loss.op->has(Fact::PicksLogProbabilities))
      finding.add("logits",
                  fmt::format("all lie between {:.3g} and {:.3g}", stats->min, stats->max));
    if (!finding.certain)
      finding.add("but", has_other_classes
                             ? "the two are over different classes"
                             : "numpy has been given the values, and may have changed them");
    finding.add("fix", fmt::format("Give the loss the scores from before the {}.", function));
    report_with_dump(std::move(finding));
  }

  model::StorageSlot<Mark> marks_{run().storages};
  struct {
    model::StorageId storage = 0;
    double elements = 0;
    Mark mark{};
  } parts_;  // of the tensor that is being filled
  std::set<std::pair<const Site*, const Site*>> reported_;
};

}  // namespace

extern constexpr RuleInfo kDoubleActivation{.name = "double_activation",
                                            .page = kDoubleActivationPage,
                                            .needs = kNeedsShapes,
                                            .make = make<DoubleActivation>,
                                            .prevents_learning = true};

}  // namespace simple_trace::rules
