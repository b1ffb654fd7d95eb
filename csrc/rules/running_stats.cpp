#include <array>
#include <bitset>
#include <cmath>
#include <ranges>

#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kRunningStatsPage = R"page(## running_stats

A batch norm's running statistics do not fit the batches that it was trained on.

A batch norm has been trained for at least 50 passes, and is then used in eval mode. In most of the
last ten, the batch's means were more than one standard deviation from the running ones, or the
deviations differed by a factor of two. The layers after it then get inputs in evaluation that they
never saw in training. The usual causes are a `momentum` that is too small for the length of the
run, one layer shared by two kinds of input, and batches that are tiny or not shuffled. The finding
is a hint. So is a batch norm that has trained weights but the statistics that it was made with, as
when a checkpoint or an average of the model has left out its buffers.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
norm = nn.BatchNorm1d(4, momentum=0.001)
model = nn.Sequential(norm, nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(60, 32, 4) + 5:
    optimizer.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    optimizer.step()
print(model.eval()(x).mean().item())
```

### Corrected

```diff
-norm = nn.BatchNorm1d(4, momentum=0.001)
+norm = nn.BatchNorm1d(4)
```

### When it may be wrong

Statistics that settle before the last evaluation are not reported, and nor is test data from
another domain. The rule compares averages over all channels, so it misses errors that cancel
between them.
)page";

class RunningStats final : public Rule {
 public:
  explicit RunningStats(const Context& context) : Rule(context) {
    subscribe(events().computed.of(Fact::UpdatesRunningStatistics), &RunningStats::computed);
    subscribe(events().ran_forward.of(Fact::BatchNorm), &RunningStats::ran_forward);
    subscribe(events().finished, &RunningStats::finish);
  }

 private:
  static constexpr int kFewestPasses = 50;
  static constexpr size_t kWindow = 10;

  struct Misfit {
    double distance = 0;  // between the means, in standard deviations
    double ratio = 1;     // of the running standard deviation to the batch's

    [[nodiscard]] bool is_large() const { return distance > 1 || ratio > 2 || ratio < 0.5; }
  };
  struct Norm {
    int64_t passes = 0;
    std::bitset<kWindow> misfits{};
    Misfit last{};  // of the large ones
  };
  struct Suspect {
    Call evaluation;
    TrainingEvent model_call;
    Norm norm;
  };

  // The kernel returns the batch's means and inverse deviations, and then the running statistics.
  void computed(const Call& call) {
    if (call.where.phase != Phase::Forward) return;
    std::array<const TensorInfo*, 4> vectors{};
    size_t count = 0;
    for (const Value& result : call.results | std::views::drop(1)) {
      const TensorInfo& tensor = result.tensor;
      if (!tensor.stats.summary || !model::is_floating_point(tensor) || tensor.elements() == 0)
        continue;
      if (count == vectors.size()) return;
      vectors[count++] = &tensor;
    }
    if (count < vectors.size()) return;
    const auto [means, inverses, running_means, variances] = vectors;
    const Misfit misfit = misfit_of(moments_of(*means), *inverses->stats.summary,
                                    moments_of(*running_means), *variances->stats.summary);
    if (norms_.find(running_means->storage) == nullptr) norms_.set(*running_means, {});
    Norm& norm = norms_[*running_means];
    ++norm.passes;
    (norm.misfits <<= 1)[0] = misfit.is_large();
    if (misfit.is_large()) norm.last = misfit;
  }

  static stats::Moments moments_of(const TensorInfo& tensor) {
    return stats::Moments::of(*tensor.stats.summary, tensor.elements());
  }

  // Single channels are not known, so each figure is the bound that is least alarming.
  static Misfit misfit_of(const stats::Moments& means, const stats::Summary& inverse_deviations,
                          const stats::Moments& running_means, const stats::Summary& variances) {
    const double distance =
        std::max(std::abs(means.root_mean_square - running_means.root_mean_square),
                 std::abs(means.mean - running_means.mean));
    const double deviation = std::max(std::sqrt(variances.mean), 1 / inverse_deviations.mean);
    const double lowest_ratio = std::sqrt(variances.min) * inverse_deviations.min;
    const double highest_ratio = std::sqrt(variances.max) * inverse_deviations.max;
    return {distance / deviation, std::max(lowest_ratio, std::min(1.0, highest_ratio))};
  }

  void ran_forward(const Call& call) {
    const TensorInfo* means = model::tensor_in(call.arguments, 3);
    if (means == nullptr || call.is_in_training_mode().value_or(true)) return;
    const Norm* norm = norms_.find(means->storage);
    if (norm == nullptr) return check_untouched(call);
    if (norm->passes < kFewestPasses || 2 * norm->misfits.count() < kWindow) {
      if (suspect_ && suspect_->evaluation.where.site->module == call.where.site->module)
        suspect_.reset();
    } else if (!suspect_ || suspect_->evaluation.where.site->module == call.where.site->module) {
      suspect_ = {call, training().model_call(), *norm};
      if (norm->passes >= kLongPatience) finish();
    }
  }

  // Only the parameters have been loaded or averaged into it.
  void check_untouched(const Call& call) {
    const TensorInfo* weight = model::tensor_in(call.arguments, 1);
    const TensorInfo* variances = model::tensor_in(call.arguments, 4);
    if (weight == nullptr || variances == nullptr) return;
    norms_.set(call.arguments[3].tensor, {});
    const auto scales = training().values().moments_of(*weight);
    const auto running = training().values().moments_of(*variances);
    if (!training().is_graph_off() || !scales || !running || scales->deviation == 0 ||
        training().values().writer_of(weight->storage).is_random || running->mean != 1 ||
        running->deviation != 0 || std::exchange(has_reported_untouched_, true))
      return;
    Finding finding = finding_at(
        false,
        fmt::format("{} has trained weights, but running statistics that have never been updated",
                    call.where.site->module.text()),
        call);
    add_model_call(finding, training().model_call());
    finding.add("measured", "every running variance is still 1");
    finding.add_parameter(weight->parameter);
    finding.add(
        "fix",
        "Save, load or average the buffers together with the parameters, or call update_bn().");
    report(std::move(finding));
  }

  void finish() {
    const auto suspect = std::exchange(suspect_, {});
    if (!suspect) return;
    const auto& [call, model_call, norm] = *suspect;
    Finding finding = finding_at(
        false,
        fmt::format("{} is evaluated with running statistics that do not fit its training batches",
                    call.where.site->module.text()),
        call);
    add_model_call(finding, model_call);
    finding.add("measured",
                fmt::format("after {} passes, a batch's means were at least {:.2g} deviations from "
                            "the running ones, whose deviations were {:.2g} times its own",
                            norm.passes, norm.last.distance, norm.last.ratio));
    finding.add_parameter(call.arguments[1].tensor.parameter);
    finding.add("fix",
                "Use a momentum near 0.1, large shuffled batches, and a batch norm of its own for "
                "each kind of input. Or else use GroupNorm or LayerNorm.");
    report(std::move(finding));
  }

  model::StorageSlot<Norm> norms_{run().storages};  // by their running means
  std::optional<Suspect> suspect_;                  // the first one, in the latest evaluation
  bool has_reported_untouched_ = false;
};

}  // namespace

extern constexpr RuleInfo kRunningStats{.name = "running_stats",
                                        .page = kRunningStatsPage,
                                        .needs = kNeedsTraining,
                                        .make = make<RunningStats>};

}  // namespace simple_trace::rules
