#include <ranges>
#include <set>

#include "check/rule.h"
#include "report/value_text.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kBroadcastPage = R"page(## broadcast

A loss compares every sample with every target, because their shapes differ.

A tensor of shape `[N, 1]` meets one of shape `[N]`, and the `[N, N]` result goes through
elementwise ops or a mask into a mean or a sum. The model then learns only the average target. The
same holds for shapes such as `[N, 1, H, W]` and `[N, H, W]`, and for a mask or two indices with
such shapes. The finding is certain inside torch's own MSE, L1, smooth L1 or Huber loss, and a hint
elsewhere.

### Faulty

```python
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
inputs, targets = torch.randn(8, 4), torch.randn(8)
predictions = model(inputs)
torch.nn.functional.mse_loss(predictions, targets).backward()
```

### Corrected

```diff
-predictions = model(inputs)
+predictions = model(inputs).squeeze(1)
```

### When it may be wrong

A pairwise loss means all pairs. There is no hint if the program plainly asks for them: the two
tensors share a storage, the same line adds the extra dimension, the op is a comparison such as `<`,
or the result meets another `[N, N]` matrix. The rule does not see inside a compiled graph.
)page";

using Shape = std::vector<int64_t>;

// Whether one is the other with extra sizes of 1, which shift its other sizes out of line.
bool are_out_of_line(const TensorInfo& a, const TensorInfo& b) {
  if (a.shape.size() == b.shape.size() || a.storage == b.storage || a.elements() != b.elements())
    return false;
  const Shape& longer = a.shape.size() > b.shape.size() ? a.shape : b.shape;
  const Shape& shorter = a.shape.size() > b.shape.size() ? b.shape : a.shape;
  const auto without_ones = [](Shape shape) { return std::erase(shape, 1), shape; };
  return !shorter.empty() && longer.front() == shorter.front() &&
         without_ones(longer) == without_ones(shorter);
}

double broadcast_elements(const TensorInfo& a, const TensorInfo& b) {
  const auto size_from_end = [](const Shape& shape, size_t d) {
    return d < shape.size() ? static_cast<double>(shape[shape.size() - 1 - d]) : 1;
  };
  double count = 1;
  for (size_t d = 0; d < std::max(a.shape.size(), b.shape.size()); ++d)
    count *= std::max(size_from_end(a.shape, d), size_from_end(b.shape, d));
  return count;
}

// An expanded tensor repeats its elements.
double distinct_elements(const TensorInfo& tensor) {
  double count = tensor.elements();
  for (size_t d = 0; d < tensor.strides.size(); ++d)
    count /=
        tensor.strides[d] == 0 && tensor.shape[d] > 0 ? static_cast<double>(tensor.shape[d]) : 1;
  return count;
}

class Broadcast final : public Rule {
 public:
  explicit Broadcast(const Context& context) : Rule(context) {
    subscribe(events().ran_forward, &Broadcast::ran_forward);
  }

 private:
  void ran_forward(const Call& call) {
    const Op& op = *call.op;
    const std::shared_ptr<Call> expansion = std::exchange(expansion_, {});
    if (op.has(Fact::ExpandsTogether) && call.arguments.size() == 3 && call.results.size() == 3 &&
        mismatched_pair(call)) {
      expansion_ = std::make_shared<Call>(call);
      return;
    }
    const TensorInfo* result = model::tensor_in(call.results, 0);
    const bool is_elementwise =
        op.is(Op::kPointwise) || op.has(Fact::Elementwise, Fact::Copies, Fact::CopiesIfNeeded);
    std::optional<Mark> mark;
    if (result == nullptr) return;
    if (op.has(Fact::Unsqueezes)) unsqueezed_ = {run().storages.id_of(*result), call.where.site};
    const bool picks = op.has(Fact::PicksSome);
    if (expansion && op.has(Fact::DistanceLoss) && expansion->where.site == call.where.site) {
      mark = {expansion, expansion->results[1].tensor.elements(), /*is_in_torchs_loss=*/true};
    } else if ((is_elementwise || picks) && mismatched_pair(call) && !is_explicit(call)) {
      mark = {std::make_shared<Call>(call), result->elements()};
    } else if (!marks_.empty() && (is_elementwise || picks || op.is(Op::kView) ||
                                   op.has(Fact::Totals, Fact::DistanceLoss))) {
      mark = carried_by(call);
      // One mask keeps some of the pairs, but two indices pick single ones, such as the diagonal.
      if (picks && std::ranges::count_if(call.arguments, model::has_storage) != 2) mark.reset();
      if (picks && mark) mark->elements = result->elements();
    }
    if (mark && result->elements() == 1 && op.has(Fact::Totals, Fact::DistanceLoss))
      report_total(*mark, call);
    if (mark && result->elements() != mark->elements) mark.reset();
    marks_.set_results(call, mark);
  }

  struct Mark {
    std::shared_ptr<const Call> expanding;
    double elements = 0;
    bool is_in_torchs_loss = false;
  };

  // The two of its arguments that are out of line, if they are broadcast to something larger.
  static std::optional<std::pair<const TensorInfo*, const TensorInfo*>> mismatched_pair(
      const Call& call) {
    const TensorInfo* first = nullptr;
    // Indices are broadcast with each other, and not with the tensor that they pick from.
    const size_t skipped = call.op->has(Fact::Gathers) && !call.arguments.empty() ? 1 : 0;
    std::optional<std::pair<const TensorInfo*, const TensorInfo*>> pair;
    double largest = 0;
    for (const Value& argument : call.arguments | std::views::drop(skipped)) {
      if (!model::has_storage(argument)) continue;
      const TensorInfo& tensor = argument.tensor;
      largest = std::max(largest, tensor.elements());
      if (!pair && first != nullptr && are_out_of_line(*first, tensor)) pair = {first, &tensor};
      if (tensor.elements() > 1) first = &tensor;
    }
    return pair && largest < broadcast_elements(*pair->first, *pair->second) ? pair : std::nullopt;
  }

  // `a[:, None] - b` asks for all pairs in so many words, and `positions < lengths` makes a mask.
  [[nodiscard]] bool is_explicit(const Call& call) const {
    const Site* site = unsqueezed_.second;
    const auto is_unsqueezed = [&](const Value& argument) {
      return model::has_storage(argument) &&
             run().storages.has_id(argument.tensor, unsqueezed_.first);
    };
    return call.op->has(Fact::Orders) ||
           (site != nullptr && site->line != 0 && site->line == call.where.site->line &&
            site->file == call.where.site->file &&
            std::ranges::any_of(call.arguments, is_unsqueezed));
  }

  // Meeting a whole matrix of another origin, such as a mask, shows that all pairs are meant.
  std::optional<Mark> carried_by(const Call& call) {
    std::optional<Mark> mark;
    double largest_other = 0;
    for (const Value& argument : call.arguments) {
      if (!model::has_storage(argument)) continue;
      const Mark* one = marks_.find(argument);
      if (one != nullptr && one->elements == argument.tensor.elements()) {
        mark = *one;
      } else {
        largest_other = std::max(largest_other, distinct_elements(argument.tensor));
      }
    }
    if (!mark || largest_other < mark->elements) return mark;
    if (!mark->is_in_torchs_loss) settled_.insert(mark->expanding->where.site);
    return std::nullopt;
  }

  void report_total(const Mark& mark, const Call& total) {
    const Call& expanding = *mark.expanding;
    const auto pair = mismatched_pair(expanding);
    if (!pair || !settled_.insert(expanding.where.site).second) return;
    const bool is_one_call = mark.is_in_torchs_loss && total.op->has(Fact::DistanceLoss);
    const Call& at = is_one_call ? total : expanding;
    Finding finding = finding_at(
        mark.is_in_torchs_loss,
        fmt::format("Shapes {} and {} are broadcast in {}, so the result covers {:.0f} pairs "
                    "instead of {:.0f}",
                    shape_text(*pair->first), shape_text(*pair->second), op_title(at),
                    broadcast_elements(*pair->first, *pair->second), pair->first->elements()),
        at);
    if (expanding.where.site != total.where.site) add_related(finding, "reduced", total);
    finding.add("fix",
                fmt::format("{} both the same shape, with squeeze() or unsqueeze().",
                            mark.is_in_torchs_loss ? "Give" : "Unless all pairs are meant, give"));
    is_one_call ? report_with_dump(std::move(finding)) : report(std::move(finding));
  }

  model::StorageSlot<Mark> marks_{run().storages};
  std::shared_ptr<Call> expansion_;                      // if it was the call before
  std::pair<model::StorageId, const Site*> unsqueezed_;  // the latest such storage, and where
  std::set<const Site*> settled_;                        // reported, or known to be meant
};

}  // namespace

extern constexpr RuleInfo kBroadcast{.name = "broadcast",
                                     .page = kBroadcastPage,
                                     .needs = kNeedsShapes,
                                     .make = make<Broadcast>,
                                     .prevents_learning = true};

}  // namespace simple_trace::rules
