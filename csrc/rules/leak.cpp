#include "check/rule.h"
#include "report/value_text.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kLeakPage = R"page(## leak

Memory grows with every step.

The bytes that a line has made, and that are still alive, reach a new high ten times with no fall in
between, and are still rising. The finding is always a hint. It names the line that made the
tensors, which is often not the one that keeps them.

It is reported when tracing ends, if it comes to 1 KB a step. A program may be killed before that,
so growth is reported at once when it reaches 256 MB and a quarter of all memory. That is also the
only growth that is reported for inference under `no_grad()`, where keeping results is usually
meant. See docs/memory.md for how growth is counted.

### Faulty

```python
import torch

torch.manual_seed(0)
model = torch.nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
history = []
for _ in range(15):
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    validation_loss = model(torch.randn(256, 16)).square().mean()
    history.append(validation_loss)  # keeps its graph too
```

### Corrected

```diff
-    history.append(validation_loss)  # keeps its graph too
+    history.append(validation_loss.item())
```

### When it may be wrong

A buffer that has filled up when tracing ends is not reported, but one that is still filling looks
like a leak. An optimizer may keep up to 250 of its past steps, as L-BFGS keeps 100. The memory of
Python's own objects is not counted.
)page";

// Less than this is a list of losses or labels, which would take years to matter.
constexpr int64_t kFewestBytesPerIteration = 1024;
// A program that grows so much may be killed before it ends, so it is told at once.
constexpr int64_t kUrgentBytes = int64_t{256} << 20;
// An optimizer may keep its past steps, as L-BFGS keeps a hundred.
constexpr int64_t kLongestHistory = 250;
constexpr size_t kMostLinesListed = 4;

class Leak final : public Rule {
 public:
  explicit Leak(const Context& context) : Rule(context) {
    subscribe(events().iteration_ended, &Leak::iteration_ended);
    subscribe(events().finished, &Leak::finish);
  }

 private:
  using Line = model::MemoryUsage::Line;

  void iteration_ended() {
    const int64_t now = run().memory().iterations();
    const bool is_due = now / kTimesToReport != std::exchange(iterations_, now) / kTimesToReport;
    if (is_due) judge(/*at_end=*/false);
  }
  // A buffer that is still filling looks like a leak, so a small one waits for the end.
  void finish() { judge(/*at_end=*/true); }

  void judge(bool at_end) {
    if (has_reported_) return;
    const model::MemoryUsage& memory = run().memory();
    const bool infers = memory.sign() == model::Iterations::Sign::InferenceStep;
    std::vector<const Line*> lines = memory.growing(kTimesToReport);
    // One tensor that grows is a longer batch or a cache, unless training keeps joining to it.
    std::erase_if(lines, [&](const Line* line) {
      const bool has_more =
          line->storages_after_last_iteration - line->growth.first_storages >= kTimesToReport;
      if (line->latest.where.phase == Phase::Optimizer && line->growth.rises <= kLongestHistory)
        return true;
      return !has_more && (infers || !line->latest.op->has(Fact::Joins));
    });
    int64_t per_iteration = 0;
    int64_t grown = 0;
    for (const Line* line : lines) {
      per_iteration += line->bytes_per_iteration();
      grown += line->grown();
    }
    int64_t alive = 0;
    for (const auto& [name, device] : memory.devices()) alive += device.bytes + device.borrowed;
    const bool is_urgent = grown >= kUrgentBytes && grown >= alive / 4;
    // Without gradients, a loop that keeps its results is usually meant to.
    if (is_urgent || (at_end && !infers && per_iteration >= kFewestBytesPerIteration))
      report_growth(lines, per_iteration, grown);
  }

  void report_growth(const std::vector<const Line*>& lines, int64_t per_iteration, int64_t grown) {
    has_reported_ = true;
    const Line& largest = *lines.front();
    Finding finding = finding_at(
        false,
        fmt::format(
            "Memory on {} grows by {} with each step, and has grown by {} in the last {} steps",
            largest.device.text(), bytes_text(per_iteration), bytes_text(grown),
            largest.growth.last_iteration - largest.growth.first_iteration),
        largest.latest);
    finding.add("measured", fmt::format("this line has {} alive, and adds {} with each step",
                                        bytes_text(largest.after_last_iteration),
                                        bytes_text(largest.bytes_per_iteration())));
    for (const Line* line :
         std::span(lines).first(std::min(lines.size(), kMostLinesListed)).subspan(1))
      add_related(finding, "also", line->latest);
    if (lines.size() > kMostLinesListed)
      finding.add("", fmt::format("and {} more lines", lines.size() - kMostLinesListed));
    finding.add("fix",
                "Look for a list or a running total that keeps these tensors, or a result of "
                "theirs with its graph. Keep item() instead, or evaluate under no_grad().");
    report(std::move(finding));
  }

  int64_t iterations_ = 0;
  bool has_reported_ = false;
};

}  // namespace

extern constexpr RuleInfo kLeak{.name = "leak",
                                .page = kLeakPage,
                                .needs = {.details = {.where = true, .memory = true}},
                                .make = make<Leak>};

}  // namespace simple_trace::rules
