#include <cmath>
#include <set>

#include "event/rank_list.h"
#include "rules/ranks_differ/weight_log.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kRanksDifferPage = R"page(## ranks_differ

The copies of a parameter on a job's ranks drift apart.

A parameter that was equal on the ranks differs after a later step, by more than rounding, so they
train different models. The rule compares its minimum, maximum, mean and norm, and names the first
step at which they part. It runs only in `simple-trace check`, on the recordings of all ranks.

The finding is certain if `DistributedDataParallel` owns the parameter, and nothing shows that the
drift is meant. It is a hint if DDP's copies differ from the start, or part in a step in which some
ops ran untraced, and it is a hint without DDP.

### Faulty

```python
import torch

torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(12, 8, 4):
    optimizer.zero_grad()
    model.module(batch).square().mean().backward()  # bypasses the wrapper
    optimizer.step()
torch.distributed.destroy_process_group()
```

### Corrected

```diff
-    model.module(batch).square().mean().backward()  # bypasses the wrapper
+    model(batch).square().mean().backward()
```

### When it may be wrong

Some programs let the copies drift. The signs of that are a step after `no_sync`, a communication
hook, a collective on the parameter itself, and leaving the wrapper after training through it.

Shards often start alike, so without DDP the parameter must have shown that it is a copy: it stayed
equal through an update, or it had the same gradient, or it began with the same varied values in a
model whose ranks exchange no activations. Under tensor or sequence parallelism, a layer norm's
weights are copies too, and so is whatever began equal and is no shard of a DTensor. That does not
hold if ranks may have layers of their own, which sends, receives and `all_to_all` suggest.
)page";

// Different processors add up a norm differently, but never disagree on a min or a max.
constexpr double kNormTolerance = 1e-5;

bool are_equal(const stats::Summary& a, const stats::Summary& b) {
  return a.min == b.min && a.max == b.max && std::abs(a.norm - b.norm) <= kNormTolerance * a.norm;
}

// Nudging a weight and undoing that, as SAM does, leaves a difference of rounding alone.
bool are_far_apart(const stats::Summary& a, const stats::Summary& b) {
  const double tolerance = kNormTolerance * stats::largest_magnitude(a);
  return std::max({std::abs(a.min - b.min), std::abs(a.max - b.max), std::abs(a.mean - b.mean)}) >
             tolerance ||
         std::abs(a.norm - b.norm) > kNormTolerance * a.norm;
}

// Finds the parameters that were equal on a job's ranks, and then are not. Each rank is compared
// with the first of its group, so memory does not grow with their number.
class Replicas {
 public:
  void add(const WeightLog& rank, Coverage& coverage);

  [[nodiscard]] size_t ranks() const { return ranks_.size(); }
  // Whether DDP owns any parameter.
  [[nodiscard]] bool has_replicas() const;
  [[nodiscard]] std::vector<Finding> findings() const;

 private:
  struct Divergence {
    int64_t step;
    int rank;
    WeightLog::Reading here;
    stats::Summary there;
    std::filesystem::path recording;
    bool had_same_gradient;
    bool is_certain = false;
    bool was_equal = true;
  };
  // One parameter on the ranks of one group.
  struct Shared {
    Symbol name;
    bool is_ddps = false;
    int first_rank = 0;
    std::map<int64_t, WeightLog::Reading> on_first_rank{};
    std::optional<Divergence> earliest{};
    std::vector<int> diverged{};
    bool is_replica = true;  // until it differs from the start on some rank
  };

  static void compare(const WeightLog& rank, const WeightLog::Weight& weight, Shared& shared);

  std::map<WeightLog::Key, Shared> shared_;
  std::vector<const Shared*> in_order_;
  std::set<int> ranks_;
};

void Replicas::add(const WeightLog& rank, Coverage& coverage) {
  // Of several recordings with one rank, all but the first are of other runs.
  if (!ranks_.insert(rank.rank).second) return;
  for (const WeightLog::Weight& weight : rank.weights) {
    if (const auto found = shared_.find(weight.key); found != shared_.end()) {
      if (weight.lived_to_end) compare(rank, weight, found->second);
    } else if (WeightLog::has_room_for_a_weight(shared_.size(), coverage)) {
      in_order_.push_back(
          &(shared_[weight.key] = {weight.name, weight.is_ddps, rank.rank, weight.by_step}));
    }
  }
}

void Replicas::compare(const WeightLog& rank, const WeightLog::Weight& weight, Shared& shared) {
  const auto start = weight.by_step.find(WeightLog::kBeforeAnyStep);
  std::optional<Divergence> divergence;
  bool was_compared = false;
  bool was_equal = false;
  bool began_equal = false;    // and not as a constant
  bool shows_replica = false;  // it stayed equal through an update, or had the same gradient
  bool is_far_apart = false;
  bool met_again = false;
  for (const auto& [step, here] : weight.by_step) {
    const auto found = shared.on_first_rank.find(step);
    if (found == shared.on_first_rank.end()) continue;
    const WeightLog::Reading& there = found->second;
    was_compared = true;
    if (are_equal(here.stats, there.stats)) {
      const bool is_constant = here.stats.min == here.stats.max;
      const bool has_moved =
          start == weight.by_step.end() || !are_equal(here.stats, start->second.stats);
      met_again |= divergence.has_value();
      was_equal = true;
      began_equal |= !is_constant;
      shows_replica |= has_moved && !is_constant && here.gradient_norm == there.gradient_norm;
      continue;
    }
    is_far_apart |= are_far_apart(here.stats, there.stats);
    if ((was_equal || shared.is_ddps) && !divergence && here.at && here.at->op != nullptr) {
      const bool has_same_gradient =
          here.gradient_norm > 0 && here.gradient_norm == there.gradient_norm;
      shows_replica |= has_same_gradient || (here.raw_gradient_norm > 0 &&
                                             here.raw_gradient_norm == there.raw_gradient_norm);
      divergence = {step, rank.rank, here, there.stats, rank.recording, has_same_gradient};
    }
  }
  if (!was_compared) return;
  // Shards often start alike, whether as zeros or from one seed. But where DTensors declare the
  // shards, the rest are copies, and a layer norm cannot be split at all.
  const bool is_whole = !rank.splits_model
                            ? began_equal
                            : (rank.has_shards && began_equal) || (weight.is_of_norm && was_equal);
  const bool is_replica =
      shared.is_ddps || shows_replica || (is_whole && !weight.is_shard && !rank.has_own_layers);
  shared.is_replica &= is_replica;
  if (!is_replica || !divergence || !is_far_apart) return;
  divergence->was_equal = was_equal;
  divergence->is_certain = shared.is_ddps && was_equal && !divergence->here.may_be_meant &&
                           !weight.is_averaged && !met_again && !divergence->here.follows_gap;
  shared.diverged.push_back(rank.rank);
  if (!shared.earliest || divergence->step < shared.earliest->step) shared.earliest = divergence;
}

bool Replicas::has_replicas() const {
  return std::ranges::any_of(in_order_, &Shared::is_ddps);
}

std::vector<Finding> Replicas::findings() const {
  std::vector<Finding> findings;
  for (const bool certain : {true, false}) {
    std::vector<const Shared*> diverged;
    std::ranges::copy_if(in_order_, std::back_inserter(diverged), [&](const Shared* shared) {
      return shared->earliest && shared->earliest->is_certain == certain &&
             (shared->is_replica || shared->is_ddps);
    });
    if (diverged.empty()) continue;
    std::ranges::stable_sort(diverged, {},
                             [](const Shared* shared) { return shared->earliest->step; });
    std::vector<Symbol> names;
    names.reserve(diverged.size());
    for (const Shared* shared : diverged) names.push_back(shared->name);
    const Shared& first = *diverged.front();
    const Divergence& divergence = *first.earliest;
    std::vector<int> ranks = first.diverged;
    std::ranges::sort(ranks);
    const std::string message =
        divergence.was_equal
            ? fmt::format("{} equal on rank {} and {}, and then {} after step {}",
                          parameters_then(names, "was", "were"), first.first_rank,
                          ranks_text(ranks), names.size() == 1 ? "differs" : "differ",
                          divergence.step)
            : fmt::format(
                  "{} between rank {} and {} from the first step, although DDP should keep them "
                  "equal",
                  parameters_then(names, "differs", "differ"), first.first_rank, ranks_text(ranks));
    Finding finding = finding_at(certain, message, *divergence.here.at);
    finding.calls.front().recording = divergence.recording;
    for (const auto& [rank, stats] : {std::pair(first.first_rank, divergence.there),
                                      std::pair(divergence.rank, divergence.here.stats)}) {
      finding.add(rank == first.first_rank ? "measured" : "",
                  fmt::format("rank {}: norm={:.9g} min={:.9g} max={:.9g}", rank, stats.norm,
                              stats.min, stats.max));
    }
    add_parameters(finding, names);
    finding.add("fix",
                !divergence.was_equal
                    ? "Load or change the weights on every rank, or before DDP wraps the model."
                : divergence.here.bypasses_wrapper
                    ? "Call the DDP wrapper, and not the module inside it, so that the "
                      "gradients are averaged."
                : divergence.had_same_gradient
                    ? "The gradients were equal, so give every rank the same learning rate "
                      "and optimizer state."
                    : "Unless that is meant, average the gradients before each step, and "
                      "clip or change them alike on every rank.");
    findings.push_back(std::move(finding));
  }
  return findings;
}

class RanksDiffer final : public Rule {
 public:
  explicit RanksDiffer(const Context& context) : Rule(context) {
    const model::Process& process = run().process;
    if (process.rank == process::kNoRank || process.exit.is_helper) return;
    const std::string_view option =
        RuleInfo{.needs = kNeedsTraining}.missing_option(process.details);
    if (option.empty()) {
      logger_.emplace(context);
    } else {
      run().coverage.skip(context.name, recorded_without(option));
    }
  }

  std::any take_result() override { return logger_ ? std::move(logger_->log) : std::any(); }
  void add_result(std::any& result) override {
    replicas_.add(std::any_cast<WeightLog&>(result), run().coverage);
  }

  void check_job(const model::Job& /*job*/, Report& /*report*/) override {
    for (Finding& finding : replicas_.findings()) report_always(std::move(finding));
    if (replicas_.ranks() == 1 && replicas_.has_replicas())
      run().coverage.skip(context().name,
                          "only one rank's recording was read: pass the job's folder");
  }

 private:
  std::optional<WeightLogger> logger_;
  Replicas replicas_;
};

}  // namespace

// It says itself what it needs, because only the recordings of ranks concern it.
extern constexpr RuleInfo kRanksDiffer{
    .name = "ranks_differ", .page = kRanksDifferPage, .make = make<RanksDiffer>};

}  // namespace simple_trace::rules
