#include <bit>
#include <cmath>
#include <map>

#include "base/mix.h"
#include "check/rule.h"
#include "event/digest.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kRecomputeDiffersPage = R"page(## recompute_differs

A checkpoint recomputes other values than its forward pass had.

The backward pass runs a checkpointed function again, and one of its results has statistics that the
same op did not have in the forward pass. The gradients then belong to another computation than the
loss does. The function usually reads something that has changed meanwhile, or draws random numbers
from a state that is not restored. The hint names the first op that differs.

### Faulty

```python
import torch
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
options = {"use_reentrant": False, "preserve_rng_state": False}
for x in torch.randn(12, 8, 6):
    optimizer.zero_grad()
    checkpoint(model, x, **options).square().mean().backward()
    optimizer.step()
```

### Corrected

```diff
-options = {"use_reentrant": False, "preserve_rng_state": False}
+options = {"use_reentrant": False}
```

### When it may be wrong

A kernel that does not repeat may differ by more than the 1% that is allowed. Only ten backward
passes are compared, from the step after the first recomputation on.
)page";

class RecomputeDiffers final : public Rule {
 public:
  explicit RecomputeDiffers(const Context& context) : Rule(context) {
    subscribe(events().computed, &RecomputeDiffers::computed);
    subscribe(events().backward_ended, &RecomputeDiffers::backward_ended);
  }

 private:
  static constexpr size_t kMostResults = 200'000;
  static constexpr double kTolerance = 0.01;  // as a share of the elements' size

  struct Line {
    int64_t step = -1;      // the latest in which it ran forward
    int64_t unmatched = 0;  // its forward calls in that step, less its recomputations
  };
  struct Difference {
    Call call;
    uint64_t key;
    stats::Moments result;
  };

  void computed(const Call& call) {
    const bool is_recomputed = call.where.phase == Phase::Recompute;
    has_recomputed_ |= is_recomputed;
    if (passes_left_ == 0 || training().steps() == steps_at_first_) [[likely]]
      return;
    const TensorInfo* tensor = model::tensor_in(call.results, 0);
    if (tensor == nullptr || !tensor->stats.summary || !tensor->stats.summary->all_finite() ||
        tensor->written || call.op->is(Op::kAllocation) || !model::is_floating_point(*tensor))
      return;
    const auto result = stats::Moments::of(*tensor->stats.summary, tensor->elements());
    if (!(result.root_mean_square >= 0 && std::isfinite(result.root_mean_square))) return;
    // The frames of a recomputation lack the outer modules.
    const Site& site = *call.where.site;
    const uint64_t key = extend_hash(extend_hash(mix(call.op->id), site.file.id(), site.line),
                                     std::bit_cast<uint64_t>(tensor->elements()));
    if (is_recomputed) return compare(call, key, result);
    if (call.where.phase != Phase::Forward || training().is_graph_off()) return;
    if (means_.size() == kMostResults) {
      if (passes_left_ == kTimesToReport)
        run().coverage.skip(context().name, table_was_full(kMostResults, "forward results"));
      return stop();
    }
    Line& line = lines_[key];
    if (line.step != training().steps()) line = {training().steps()};
    ++line.unmatched;
    means_.emplace(std::pair(key, result.root_mean_square), result.mean);
  }

  void compare(const Call& call, uint64_t key, const stats::Moments& result) {
    const auto line = lines_.find(key);
    if (line == lines_.end() || line->second.step != training().steps()) return;
    --line->second.unmatched;
    const double margin = kTolerance * result.root_mean_square;
    const bool is_known = std::any_of(
        means_.lower_bound({key, result.root_mean_square - margin}),
        means_.upper_bound({key, result.root_mean_square + margin}),
        [&](const auto& near) { return std::abs(near.second - result.mean) <= margin; });
    if (!is_known && !first_) first_ = {call.head(), key, result};
  }

  void report_difference(const Difference& difference) {
    const auto& [call, key, result] = difference;
    // An adjoint method runs the model more often than its forward pass did with a graph.
    if (lines_[key].unmatched < 0) return;
    stop();
    Finding finding = finding_at(
        false, op_title(call) + " gives other values when its checkpoint is recomputed", call);
    add_related(finding, "backward", run().last_backward());
    finding.add("measured", fmt::format("its result has a root mean square of {:.3g} and a mean of "
                                        "{:.3g}, which it had in no forward pass",
                                        result.root_mean_square, result.mean));
    finding.add("fix",
                "Pass the function everything that changes as an argument, and leave "
                "preserve_rng_state on.");
    report(std::move(finding));
  }

  void backward_ended() {
    if (!std::exchange(has_recomputed_, false)) return;
    if (const auto first = std::exchange(first_, {})) report_difference(*first);
    if (!steps_at_first_) {
      steps_at_first_ = training().steps();
      passes_left_ = kTimesToReport;
    } else if (!means_.empty() && --passes_left_ == 0) {
      stop();
    }
  }

  void stop() {
    passes_left_ = 0;
    means_.clear();
    lines_.clear();
  }

  // Of forward results, by a key for their op, line and elements, and then by root mean square.
  std::multimap<std::pair<uint64_t, double>, double> means_;
  std::map<uint64_t, Line> lines_;   // by the same keys
  std::optional<Difference> first_;  // in this backward pass
  // The step of the first recomputation is left out, since its forward passes have been missed.
  std::optional<int64_t> steps_at_first_;
  int passes_left_ = 0;  // that recompute something
  bool has_recomputed_ = false;
};

}  // namespace

extern constexpr RuleInfo kRecomputeDiffers{.name = "recompute_differs",
                                            .page = kRecomputeDiffersPage,
                                            .needs = kNeedsTraining,
                                            .make = make<RecomputeDiffers>};

}  // namespace simple_trace::rules
