#include <map>
#include <ranges>

#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kUnusedResultPage = R"page(## unused_result

A step of the model is computed and thrown away.

In every pass, an op or a chain of ops makes a new version of a tensor, with the same shape, and
nothing uses it. The model then goes on with the old version. Usually an assignment is missing, as
in `x.masked_fill(mask, 0)` on a line of its own, or a layer is given the wrong variable. The
finding is a hint.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
first, second = model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for x in torch.randn(12, 32, 6):
    optimizer.zero_grad()
    hidden = first(x)
    hidden.relu()
    (second(hidden) - x[:, :4].abs()).square().mean().backward()
    optimizer.step()
```

### Corrected

```diff
-    hidden.relu()
+    hidden = hidden.relu()
```

### When it may be wrong

The result may be kept for later. An unused head or pooler has another shape than its input, and is
not reported. Nor is code in an installed package.
)page";

class UnusedResult final : public Rule {
 public:
  explicit UnusedResult(const Context& context) : Rule(context) {
    subscribe(events().passes_sampled, &UnusedResult::passes_sampled);
  }

 private:
  // The ops that lead from a tensor which the loss depends on to a result that nothing uses.
  struct Chain {
    int pass;
    const Node* start;
    const Node* end;
    const Node* instead = nullptr;  // the next op that takes the same tensor
    std::vector<Symbol> parameters{};
  };

  using Nodes = std::ranges::subrange<std::deque<Node>::const_iterator>;

  void passes_sampled(const model::ForwardGraph& graph) {
    std::map<uint32_t, std::vector<Chain>> lines;
    int pass = 0;
    for (auto node = graph.nodes.begin(); node != graph.nodes.end(); ++node) {
      pass += node->is_loss ? 1 : 0;
      const Site& site = *node->call.where.site;
      const TensorInfo* result = node->result();
      if (!node->users.empty() || result == nullptr || !result->in_graph || result->written ||
          result->elements() < 2 || !is_users(site) || model::only_copies(*node->call.op))
        continue;
      if (auto chain = chain_to(*node, pass, {node + 1, graph.nodes.end()}))
        lines[site.id].push_back(*std::move(chain));
    }
    for (const auto& [site, chains] : lines) {
      if (chains.back().pass > chains.front().pass) report_chains(chains);
    }
  }

  [[nodiscard]] std::optional<Chain> chain_to(const Node& end, int pass, const Nodes& later) const {
    Chain chain{pass, &end, &end};
    size_t input = 0;
    for (const Node* node = &end; node != nullptr && !node->reaches_loss;
         node = node->makers[input]) {
      input = main_input_of(node->call);
      if (model::tensor_in(node->call.arguments, input) == nullptr || node->users.size() > 1)
        return std::nullopt;
      chain.start = node;
      for (const Value& argument : node->call.arguments | std::views::reverse) {
        const model::Parameter* parameter =
            argument.tensor.trainable ? training().parameter_of(argument.tensor) : nullptr;
        if (parameter != nullptr && parameter->gradients == 0)
          chain.parameters.insert(chain.parameters.begin(), parameter->name);
      }
    }
    const TensorInfo& old = chain.start->call.arguments[input].tensor;
    if (old.shape != end.result()->shape || old.is_parameter()) return std::nullopt;
    for (const Node& node : later) {
      for (size_t i = 0; i < node.makers.size() && node.reaches_loss; ++i) {
        const TensorInfo& taken = node.call.arguments[i].tensor;
        if (taken.storage == old.storage && taken.offset == old.offset &&
            taken.elements() == old.elements() && node.makers[i] == chain.start->makers[input])
          chain.instead = &node;
      }
      if (chain.instead != nullptr || node.is_loss) break;
    }
    if (chain.instead == nullptr) return std::nullopt;
    // The probabilities that a model returns beside its logits are for a caller to use or not.
    const bool is_spare_output =
        chain.instead->has(Fact::CrossEntropy, Fact::TakesBinaryLogits, Fact::LogSoftmax);
    return is_spare_output ? std::nullopt : std::optional(chain);
  }

  // where() takes its condition first.
  static size_t main_input_of(const Call& call) {
    return std::ranges::find_if(
               call.arguments,
               [](const Value& one) { return model::is_floating_point(one.tensor); }) -
           call.arguments.begin();
  }

  void report_chains(const std::vector<Chain>& chains) {
    const Chain& first = chains.front();
    std::vector<Symbol> names;
    for (const Chain& chain : chains) {
      for (const Symbol name : chain.parameters) {
        if (std::ranges::count(names, name) == 0) names.push_back(name);
      }
    }
    Finding finding = finding_at(
        false,
        fmt::format("The result of {} is never used{}", op_title(first.end->call),
                    names.empty()
                        ? ""
                        : ", so " + parameters_then(names, "does not learn", "do not learn")),
        first.end->call);
    add_related(finding, "instead", first.instead->call);
    finding.add("measured", fmt::format("it was computed {} times, and each time the pass went on "
                                        "with the tensor from before it",
                                        chains.size()));
    add_parameters(finding, names);
    finding.add("fix", "Assign the result and pass it on, or else remove the op.");
    report(std::move(finding));
  }
};

}  // namespace

extern constexpr RuleInfo kUnusedResult{.name = "unused_result",
                                        .page = kUnusedResultPage,
                                        .needs = kNeedsTraining,
                                        .make = make<UnusedResult>,
                                        .prevents_learning = true};

}  // namespace simple_trace::rules
