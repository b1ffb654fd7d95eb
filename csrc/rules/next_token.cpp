#include <map>
#include <unordered_set>

#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kNextTokenPage = R"page(## next_token

A language model is not trained to predict its next token.

The labels of a cross-entropy come from the same tensor as the tokens that the model embeds, and one
of these holds:

- the labels are at the same positions, so the model learns to copy its input;
- they are two positions on, because they have been shifted twice;
- they are one position on, but attention has no mask or a recurrent layer is bidirectional, so the
  model can read its label.

In the first and the last case the loss falls beautifully, and the generated text is nonsense. The
finding is a hint.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 20))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for tokens in torch.randint(20, (12, 4, 9)):
    optimizer.zero_grad()
    logits, labels = model(tokens), tokens
    nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
    optimizer.step()
```

### Corrected

```diff
-    logits, labels = model(tokens), tokens
+    logits, labels = model(tokens[:, :-1]), tokens[:, 1:]
```

### When it may be wrong

An autoencoder may be meant to give back its tokens. A masked language model changes its inputs, and
is not reported. Inputs and labels that a DataLoader's worker sends separately cannot be compared.
)page";

// Where a tensor's first element was before it was copied.
struct Place {
  const Node* maker;
  uint64_t storage;
  int64_t offset;
};

// Labels may have had their padding replaced on the way, which inputs must not.
Place place_of(const Node& user, size_t argument, bool may_be_masked) {
  Place place{};
  for (const Node* node = &user;;) {
    const TensorInfo& tensor = node->call.arguments[argument].tensor;
    place = {node->makers[argument], tensor.storage,
             place.offset + std::clamp<int64_t>(tensor.offset, 0, INT32_MAX)};
    node = place.maker;
    if (node == nullptr) return place;
    const Op& op = *node->call.op;
    // A batch is traced by its first sample, which follows the head of the list.
    argument = op.has(Fact::Joins) ? 1 : 0;
    const bool keeps_places =
        model::copies_first_argument(op) || op.has(Fact::PicksSome) ||
        (op.has(Fact::Joins) && model::dimension_of(node->call).value_or(0) == 0) ||
        (may_be_masked && op.has(Fact::Masks, Fact::WritesAtIndices));
    if (!keeps_places || model::tensor_in(node->call.arguments, argument) == nullptr) return place;
  }
}

class NextToken final : public Rule {
 public:
  explicit NextToken(const Context& context) : Rule(context) {
    subscribe(events().passes_sampled, &NextToken::passes_sampled);
  }

 private:
  void passes_sampled(const model::ForwardGraph& graph) {
    std::map<int64_t, const Node*> embeddings;  // the latest for each size of vocabulary
    std::optional<Finding> finding;
    for (const Node& node : graph.nodes) {
      const TensorInfo* first = model::tensor_in(node.call.arguments, 0);
      const TensorInfo* second = model::tensor_in(node.call.arguments, 1);
      if (!node.reaches_loss || first == nullptr || second == nullptr || first->shape.size() < 2)
        continue;
      if (node.has(Fact::Embedding)) embeddings[first->shape[0]] = &node;
      if (!node.has(Fact::CrossEntropy, Fact::PicksLogProbabilities)) continue;
      const auto found = embeddings.find(first->shape[1]);
      if (found == embeddings.end()) continue;
      const Node& embedding = *found->second;
      const Place inputs = place_of(embedding, 1, /*may_be_masked=*/false);
      const Place labels = place_of(node, 1, /*may_be_masked=*/true);
      const int64_t shift =
          labels.offset - inputs.offset - skipped_positions(node, first->shape[1]);
      if (inputs.storage != labels.storage || inputs.maker != labels.maker ||
          second->elements() > embedding.call.arguments[1].tensor.elements())
        continue;
      // Further heads may look further ahead.
      if (shift == 1) return check_masks(graph, embedding, node);
      if (finding || (shift != 0 && shift != 2)) continue;
      finding = finding_at(
          false,
          shift == 0
              ? "Each label is the input token at the same position, so the model learns to copy"
              : "The labels are shifted twice, so the model learns to skip a token",
          node.call);
      add_related(*finding, "input", embedding.call);
      finding->add(
          "measured",
          fmt::format("the labels begin {} positions after the inputs in one tensor", shift));
      finding->add("fix", "Shift once: score the logits of each position against the next token.");
    }
    if (finding) report(*std::move(finding));
  }

  void check_masks(const model::ForwardGraph& graph, const Node& embedding, const Node& loss) {
    const std::vector<int64_t>& tokens = embedding.call.arguments[1].tensor.shape;
    // One label for a whole context may rightly depend on all of it.
    if (loss.call.arguments[1].tensor.elements() * 2 <=
        embedding.call.arguments[1].tensor.elements())
      return;
    std::unordered_set<const Node*> from_tokens{&embedding};
    for (const Node& node : graph.nodes) {
      if (&node == &loss) return;
      if (std::ranges::none_of(node.makers,
                               [&](const Node* maker) { return from_tokens.contains(maker); }))
        continue;
      from_tokens.insert(&node);
      if (!node.reaches_loss || !looks_ahead(node, from_tokens, tokens)) continue;
      Finding finding = finding_at(
          false, op_title(node.call) + " lets each position see the token that is its label",
          node.call);
      add_related(finding, "input", embedding.call);
      add_related(finding, "loss", loss.call);
      finding.add("measured", "the labels are the inputs one position on, and the op has no mask");
      finding.add("fix",
                  "Give attention a causal mask, and run a recurrent layer in one direction.");
      return report(std::move(finding));
    }
  }

  static bool looks_ahead(const Node& node, const std::unordered_set<const Node*>& from_tokens,
                          const std::vector<int64_t>& tokens) {
    const Call& call = node.call;
    if (node.has(Fact::Recurrent)) return call.is_set("bidirectional");
    const Node* keys_user = &node;
    if (node.has(Fact::Softmax)) {
      for (keys_user = node.source_of(0); keys_user != nullptr && keys_user->is_unary();)
        keys_user = keys_user->source_of(0);
      if (keys_user == nullptr || !keys_user->has(Fact::MultipliesMatrices)) return false;
      // A mask may also be applied to the weights.
      if (std::ranges::any_of(node.users,
                              [](const Node* user) { return user->has(Fact::Masks, Fact::Mul); }))
        return false;
    } else if (const Value* mask = call.argument("attn_mask");
               !node.has(Fact::Attention) || mask == nullptr || mask->kind != Value::Kind::None ||
               call.is_set("is_causal")) {
      return false;
    }
    // An encoder's keys are rightly all in view.
    const std::vector<int64_t>& shape = call.arguments[0].tensor.shape;
    return keys_user->makers.size() > 1 && from_tokens.contains(keys_user->makers[1]) &&
           shape.size() > 2 && shape.end()[-2] > 1 &&
           std::ranges::count(tokens, shape.end()[-2]) > 0;
  }

  // How many positions have been sliced off the front of the logits.
  static int64_t skipped_positions(const Node& loss, int64_t classes) {
    int64_t offset = 0;
    for (const Node* node = &loss;
         node != nullptr && model::tensor_in(node->call.arguments, 0) != nullptr &&
         (node == &loss || model::only_copies(*node->call.op) || node->has(Fact::LogSoftmax));
         node = node->makers[0])
      offset += std::clamp<int64_t>(node->call.arguments[0].tensor.offset, 0, INT32_MAX);
    return classes > 0 ? offset / classes : 0;
  }
};

}  // namespace

extern constexpr RuleInfo kNextToken{
    .name = "next_token", .page = kNextTokenPage, .needs = kNeedsTraining, .make = make<NextToken>};

}  // namespace simple_trace::rules
