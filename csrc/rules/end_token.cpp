#include <map>

#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kEndTokenPage = R"page(## end_token

Generation waits for a token that is never a label.

Training leaves one token out of the loss, through `ignore_index` or by replacing it with -100.
Later the program compares the tokens that the model has chosen with that one, to see whether a
sequence has ended. The model has never learnt to produce it, so it does not stop. This happens when
the end token also serves as padding. The finding is a hint.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
END, PAD = 1, 1
for tokens in torch.randint(1, 20, (12, 4, 9)):
    optimizer.zero_grad()
    logits, labels = model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:]
    nn.functional.cross_entropy(logits, labels, ignore_index=PAD).backward()
    optimizer.step()
print((model(tokens[:, -1]).argmax(-1) == END).any().item())
```

### Corrected

```diff
-END, PAD = 1, 1
+END, PAD = 1, 0
```

### When it may be wrong

A pretrained model may already know when to stop. A comparison in plain Python, after `item()`, is
not seen.
)page";

class EndToken final : public Rule {
 public:
  explicit EndToken(const Context& context) : Rule(context) {
    subscribe(events().ran_forward.of(Fact::TestsEquality, Fact::TestsMembership, Fact::Masks,
                                      Fact::WritesAtIndices, Fact::Loss, Fact::Chooses,
                                      Fact::ChoosesIfItGivesIndices),
              &EndToken::ran_forward);
  }

 private:
  static constexpr double kIgnoredLabel = -100;
  static constexpr size_t kMostTokens = 16;

  void ran_forward(const Call& call) {
    const Op& op = *call.op;
    const TensorInfo* first = model::tensor_in(call.arguments, 0);
    const TensorInfo* result = model::tensor_in(call.results, 0);
    if (first == nullptr || result == nullptr) return;
    if (op.has(Fact::Loss)) {
      const Value* ignored = call.argument("ignore_index");
      if (ignored == nullptr || !result->in_graph) return;
      if (ignored->integer >= 0) ignore(static_cast<double>(ignored->integer), call);
      has_trained_ = true;
    } else if (op.has(Fact::Masks, Fact::WritesAtIndices)) {
      const stats::Summary* labels = training().stats_of(*result);
      if (labels != nullptr && labels->min == kIgnoredLabel &&
          model::ArgumentStorages(call).contains(mask_))
        ignore(masked_token_, call);
    } else if (op.has(Fact::Chooses, Fact::ChoosesIfItGivesIndices)) {
      const TensorInfo& indices = call.results[call.results.size() - 1].tensor;
      if (model::is_floating_point(*first) && !model::is_floating_point(indices))
        chosen_ = {run().storages.id_of(indices), indices.elements()};
    } else if (const std::optional<double> token = token_in(call)) {
      note_comparison(call, *first, *token);
    }
  }

  // The number that a comparison takes as its second argument.
  [[nodiscard]] std::optional<double> token_in(const Call& call) const {
    if (call.arguments.size() < 2 || model::is_floating_point(call.arguments[0].tensor))
      return std::nullopt;
    const Value& other = call.arguments[1];
    if (!model::has_storage(other)) return model::number_in(other);
    const stats::Summary* stats = training().stats_of(other.tensor);
    return stats != nullptr && other.tensor.elements() == 1 ? std::optional(stats->min)
                                                            : std::nullopt;
  }

  void ignore(double token, const Call& call) {
    if (ignored_.size() < kMostTokens && !ignored_.contains(token)) ignored_[token] = call.head();
  }

  void note_comparison(const Call& call, const TensorInfo& tokens, double token) {
    // An attention mask is compared with 0 too, but it holds no tokens.
    const stats::Summary* stats = training().values().stats_around(tokens);
    mask_ = stats == nullptr || stats->max > 1 ? call.results[0].tensor.storage : UINT64_MAX;
    masked_token_ = token;
    const auto found = ignored_.find(token);
    if (!has_trained_ || found == ignored_.end() || tokens.elements() != chosen_.second) return;
    // The new token is compared as it is, or as the last column of the sequences.
    const Op* writer = training().values().writer_of(tokens.storage).op;
    const bool is_last_column =
        writer != nullptr && writer->has(Fact::Joins) && !tokens.fills_storage;
    if (!is_last_column && !run().storages.has_id(tokens, chosen_.first)) return;
    Finding finding = finding_at(
        false, fmt::format("Generation waits for token {}, which the loss leaves out", token),
        found->second);
    add_related(finding, "compared", call);
    finding.add("measured",
                fmt::format("{} drops every label that is {}", op_title(found->second), token));
    finding.add("fix",
                "Pad with a token of its own, or mask the labels by position, so that the end "
                "token stays a label.");
    report(std::move(finding));
  }

  std::map<double, Call> ignored_;  // with the op that leaves each token out
  uint64_t mask_ = UINT64_MAX;      // the storage of the latest comparison of tokens
  double masked_token_ = 0;
  std::pair<model::StorageId, double> chosen_;  // the latest choice of tokens, and their number
  bool has_trained_ = false;
};

}  // namespace

extern constexpr RuleInfo kEndToken{
    .name = "end_token", .page = kEndTokenPage, .needs = kNeedsTraining, .make = make<EndToken>};

}  // namespace simple_trace::rules
