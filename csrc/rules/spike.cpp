#include <cmath>

#include "base/mix.h"
#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kSpikePage = R"page(## spike

One loss is ten times as large as all the losses before it.

The rule needs eight earlier losses. It compares those that one line gives to `backward()` for one
model and one set of terms, without any loss scale. The finding is always a hint.

One bad batch can undo much training, so the finding follows the loss back to the first forward op
whose result left its usual range: its norm or its largest magnitude tripled, or its positive
minimum fell tenfold, as a divisor's does.

A jump in the first 100 steps, after a step has moved a weight by more than its size, is left out if
another rule such as `learning_rate` names its cause.

### Faulty

```python
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = torch.randn(12, 8, 4)
batches[10, 3, 0] = -9999  # the data set's code for a missing value
for batch in batches:
    optimizer.zero_grad()
    (model(batch) - 1).square().mean().backward()
    optimizer.step()
```

### Corrected

```diff
 for batch in batches:
+    batch = batch.masked_fill(batch == -9999, 0)
```

### When it may be wrong

A loss may rise that much for a good reason, such as a change of task or of data. The trials of a
line search, and values that only `autograd.grad()` differentiates, are left out. In compiled code
the rule can name only the graph or the fused kernel.
)page";

constexpr int kFewestBefore = 8;
constexpr double kJump = 10;
// An op is followed from a smaller jump than the loss, since a square makes the two alike.
constexpr double kJumpOfOp = 3;
constexpr size_t kMostSeries = 1000;
constexpr size_t kMostRanges = 100'000;

// What one op's results at one line have been like.
struct Range {
  int64_t count = 0;
  double largest = 0;  // in magnitude
  double largest_norm = 0;
  double lowest_min = HUGE_VAL;
  double highest_min = -HUGE_VAL;

  // How the statistics lie outside it, or else empty.
  [[nodiscard]] std::string how_outside(const stats::Summary& stats) const {
    if (count < kFewestBefore) return "";
    if (const double size = stats::largest_magnitude(stats); size > kJumpOfOp * largest)
      return fmt::format("its largest magnitude is {:.3g}, and had been at most {:.3g}", size,
                         largest);
    if (stats.norm > kJumpOfOp * largest_norm)
      return fmt::format("its norm is {:.3g}, and had been at most {:.3g}", stats.norm,
                         largest_norm);
    // A divisor or a logarithm's argument goes wrong by coming close to zero.
    if (lowest_min > 0 &&
        stats.min * kJump * std::max(1.0, highest_min / lowest_min / kJump) < lowest_min)
      return fmt::format("its min is {:.3g}, and had been at least {:.3g}", stats.min, lowest_min);
    return "";
  }

  void add(const stats::Summary& stats) {
    ++count;
    largest = std::max(largest, stats::largest_magnitude(stats));
    largest_norm = std::max(largest_norm, stats.norm);
    lowest_min = std::min(lowest_min, stats.min);
    highest_min = std::max(highest_min, stats.min);
  }
};

class Spike final : public Rule {
 public:
  explicit Spike(const Context& context) : Rule(context) {
    subscribe(events().computed, &Spike::computed);
    subscribe(events().ran_forward, &Spike::ran_forward);
    subscribe(events().backward_began, &Spike::backward_began);
    subscribe(events().update_measured, &Spike::update_measured);
    subscribe(events().finished, &Spike::finish);
    decide_after(kSymptomPatience, &Spike::report_symptoms);
  }

 private:
  // An outlier is handed on for as long as each result is out of its own range too.
  void computed(const Call& call) {
    const TensorInfo* result = model::tensor_in(call.results, 0);
    if (call.where.phase != Phase::Forward || result == nullptr || !result->stats.summary ||
        !model::is_floating_point(*result))
      return;
    const auto last_offset = [this](const TensorInfo& offsets) {
      const stats::Summary* stats = training().stats_of(offsets);
      return stats != nullptr ? stats->max : NAN;
    };
    if (call.op->has(Fact::StopsAtLastOffset) && model::unwritten_end_of(call, 0, last_offset))
      return marks_.erase(*result);
    empty_if_full(ranges_, kMostRanges, "ranges of results", run().coverage);
    // One line often runs an op on a whole batch, and again on a statistic of it.
    const uint64_t variant =
        result->shape.size() +
        16 * static_cast<uint64_t>(result->shape.empty() ? 0 : result->shape.back() == 1);
    Range& range = ranges_[(uint64_t{call.where.site->id} << 32) | (uint64_t{call.op->id} << 8) |
                           (variant % 256)];
    std::string how = range.how_outside(*result->stats.summary);
    range.add(*result->stats.summary);
    if (how.empty()) return marks_.erase(*result);
    Mark first;
    for (const Value& argument : call.arguments) {
      const Mark* mark = marks_.find(argument);
      if (mark != nullptr && (!first || (*mark)->call.index < first->call.index)) first = *mark;
    }
    if (!first) first = outlier_at(call, std::move(how));
    first->moved_weights |= result->written && training().parameter_of(*result) != nullptr;
    marks_.set(*result, first);
  }

  // One line may call backward() for several models, or on a sum with a rare extra term.
  void ran_forward(const Call& call) {
    const TensorInfo* result = model::tensor_in(call.results, 0);
    if (result == nullptr || !result->in_graph || result->trainable) return;
    if (result->elements() == 1) terms_ |= uint64_t{1} << (mix(call.where.site->id) % 64);
    for (const Value& argument : call.arguments) {
      if (!model::has_storage(argument) || !argument.tensor.trainable ||
          argument.tensor.parameter.empty())
        continue;
      model::Parameter* parameter = training().parameter_of(argument.tensor);
      last_parameter_ =
          parameter != nullptr ? parameter->weak_from_this() : std::weak_ptr<model::Parameter>();
    }
  }

  void backward_began(const model::BackwardPass& pass) {
    for (const model::Loss& loss : pass.losses) {
      // A line search or a sampler tries points that it is free to reject.
      if (!loss.value || run().is_in_trial() || loss.call.where.label.text() == kGradLabel)
        continue;
      empty_if_full(series_, kMostSeries, "series of losses", run().coverage);
      const auto model = last_parameter_.lock();
      Series& series =
          series_[{loss.call.where.site, terms_, model != nullptr ? model->serial : 0}];
      const bool jumps = series.count >= kFewestBefore && series.highest > 0 &&
                         *loss.value >= kJump * series.highest;
      if (series.trial && *loss.value <= series.before_trial * (1 + 1 / kJump))
        series.trial.reset();
      if (series.trial && series.count - series.trial_at == kTimesToReport)
        report(*std::exchange(series.trial, {}));
      // A run that diverges jumps at every step.
      if (!std::exchange(series.has_jumped, jumps) && jumps && !series.trial)
        report_jump(loss, series);
      series.latest = *loss.value;
      ++series.count;
      series.highest = std::max(series.highest, std::abs(*loss.value));
    }
    marks_.clear();
    terms_ = 0;
  }

  struct Outlier {
    Call call;
    std::string how;
    bool moved_weights = false;  // in an update by hand
  };
  using Mark = std::shared_ptr<Outlier>;
  struct Series {
    int64_t count = 0;
    double highest = 0;
    bool has_jumped = false;
    double latest = 0;
    // A jump that may be a trial of a line search, until the loss is as low as before it.
    std::optional<Finding> trial{};
    double before_trial = 0;
    int64_t trial_at = 0;
  };

  Mark outlier_at(const Call& call, std::string how) const {
    auto outlier = std::make_shared<Outlier>(Outlier{call, std::move(how)});
    for (Value& argument : outlier->call.arguments) {
      const stats::Summary* stats = model::has_storage(argument) && !argument.tensor.written
                                        ? training().stats_of(argument.tensor)
                                        : nullptr;
      if (stats != nullptr) argument.tensor.stats.summary = stats::Summary(*stats);
    }
    return outlier;
  }

  void report_jump(const model::Loss& loss, Series& before) {
    const Mark* mark = marks_.find(loss.call.arguments[0]);
    const Call& at = mark != nullptr ? (*mark)->call : loss.call;
    Finding finding = finding_at(
        false,
        fmt::format("The loss jumps to {:.4g}{}, after {} losses of at most {:.4g}", *loss.value,
                    step_text(loss.call.where, " in "), before.count, before.highest),
        at);
    if (mark != nullptr) {
      finding.add("first", fmt::format("{} left its usual range: {}", op_title(at), (*mark)->how));
      add_inputs(finding, at);
      add_related(finding, "backward", loss.call);
    }
    finding.add("fix",
                "Look at this batch and at any divisor near zero, or else clip the gradients.");
    if (mark == nullptr || !(*mark)->moved_weights) return report_or_wait(std::move(finding));
    std::tie(before.trial, before.before_trial, before.trial_at) =
        std::tuple(std::move(finding), before.latest, before.count);
  }

  void update_measured(const TrainingEvent& update, model::Parameter* parameter) {
    has_made_large_step_ |= model::relative_step(update, parameter) > 1;
  }

  // Early jumps that follow a large step may only show that the learning rate is too high.
  void report_or_wait(Finding finding) {
    if (!has_made_large_step_ || training().steps() >= kPatience) return report(std::move(finding));
    symptoms_.push_back(std::move(finding));
  }

  void report_symptoms() {
    for (Finding& finding : std::exchange(symptoms_, {})) report_symptom(std::move(finding));
  }

  void finish() {
    for (auto& [key, series] : series_) {
      if (series.trial) report(*std::exchange(series.trial, {}));
    }
  }

  std::unordered_map<uint64_t, Range> ranges_;
  model::StorageSlot<Mark> marks_{run().storages};
  uint64_t terms_ = 0;  // a bit for each line that has made a part of this pass's loss
  std::weak_ptr<model::Parameter> last_parameter_;
  std::map<std::tuple<const Site*, uint64_t, uint64_t>, Series> series_;
  bool has_made_large_step_ = false;
  std::vector<Finding> symptoms_;
};

}  // namespace

extern constexpr RuleInfo kSpike{
    .name = "spike", .page = kSpikePage, .needs = kNeedsStats, .make = make<Spike>};

}  // namespace simple_trace::rules
