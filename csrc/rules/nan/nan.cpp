#include <algorithm>
#include <deque>

#include "base/mailbox.h"
#include "check/rule.h"
#include "dump/offers.h"
#include "rules/nan/origin_dumps.h"
#include "rules/nan/report.h"
#include "rules/nan/search.h"

namespace simple_trace::rules {

constexpr std::string_view kNanPage = R"page(## nan

A NaN or Inf reaches the loss, a parameter or a value that the program reads.

The finding names the op that made the value, which is often far from where it shows up, and the
path that it took. It is certain if the value reaches the loss, a parameter, an optimizer's state,
an op that fails or an op such as `argmax`, or if the program reads it. It is at most a hint if the
program shows that it expects the value, by testing for it or masking it off, and for a metric such
as 0/0 that is only read. A NaN that decides a comparison or a cast, or that no op uses, is a hint.
The details are in docs/nan.md.

### Faulty

```python
import torch

logits = torch.tensor([[0.0, 200.0]], requires_grad=True)
probabilities = logits.softmax(dim=1)
entropy = -(probabilities * probabilities.log()).sum()
entropy.backward()
```

### Corrected

```diff
-entropy = -(probabilities * probabilities.log()).sum()
+entropy = -(probabilities * logits.log_softmax(dim=1)).sum()
```

### When it may be wrong

A computed NaN that the program prints on purpose is reported. The -Inf of an attention mask is not,
and nor is an overflow that a `GradScaler` skips or a line search rejects. The rule does not follow
values through quantized tensors, and in compiled code it can name only the fused kernel.
)page";

namespace nan {
namespace {

bool has_nan(const TensorInfo& tensor) {
  const auto& summary = tensor.stats.any_summary();
  return summary && summary->nan > 0;
}

// Live, it reports each harm as it comes. From recordings it waits for the whole job, because the
// values may have come from a worker or another rank.
class Nan final : public Rule {
 public:
  explicit Nan(const Context& context) : Rule(context), search_(run(), context.setup) {
    subscribe(events().call_began, &Nan::call_began);
    subscribe(events().call_ended, &Nan::call_ended);
    subscribe(events().backward_began, &Nan::backward_began);
    subscribe(events().finished, &Nan::finish);
    if (context.setup.is_live) mailbox::open();
    if (run().dump_store == nullptr) return;
    dumps_.emplace(*run().dump_store);
    search_.on_origin = [this](const auto& origin) { dumps_->note_origin(origin); };
  }

  void report_again(bool is_new_cell) override {
    search_.report_again(/*even_for_old_values=*/is_new_cell);
  }

  std::any take_result() override {
    return search_.saw_nothing() ? std::any() : search_.take_outcome();
  }
  void add_result(std::any& result) override {
    outcomes_.push_back(std::any_cast<NanSearch::Outcome>(std::move(result)));
  }

  void check_job(const model::Job& /*job*/, Report& report) override {
    for (const auto& [harm, other_ranks] : harms_across_ranks(outcomes_)) {
      Finding finding = finding_for(harm);
      add_other_ranks(finding, other_ranks);
      report_always(std::move(finding));
    }
    std::vector<const NanSearch::OriginSite*> harmless;
    for (const NanSearch::Outcome& outcome : outcomes_) {
      for (const NanSearch::OriginSite& site : outcome.harmless) harmless.push_back(&site);
    }
    complete_report(report, harmless, context().setup.lists_all);
  }

 private:
  using Blame = std::pair<CallId, uint64_t>;  // a worker's call, and the serial of its arrival here
  static constexpr size_t kMostBlamed = 256;

  void call_began(const Call& call, model::Owner owner) {
    search_.begin(call, owner);
    if (dumps_) dumps_->began(call, search_.tracker());
    publish_new_harms();
  }

  void call_ended(const Call& call, model::Owner owner) {
    search_.end(call, owner);
    if (dumps_) dumps_->ended(call);
    publish_new_harms();
  }

  void backward_began(const model::BackwardPass& pass) { search_.begin_backward(pass); }

  void finish() {
    // A harm may be traced to a result that seems unused, because a worker took it.
    search_.decide_pending();
    publish_new_harms();
    search_.finish();
    publish_new_harms();
  }

  void publish_new_harms() {
    if (!context().setup.is_live || (search_.harms.empty() && search_.worker_outputs.empty()))
        [[likely]]
      return;
    for (const WorkerOutput& worker_output : std::exchange(search_.worker_outputs, {})) {
      const Origin& origin = *worker_output.taint->origin;
      if (origin.handle.op != nullptr && origin.kind != Origin::Kind::Deliberate)
        dump::offer(origin.handle, "");
      post_worker_output(worker_output);
    }
    const auto posted =
        search_.harms.empty() ? std::vector<WorkerOutput>() : posted_worker_outputs();
    for (Harm& harm : std::exchange(search_.harms, {})) {
      const Origin* arrived = harm.path->origin.get();
      harm.path = traced_to_worker(harm.path, unused(posted, *arrived));
      if (const Origin& origin = *harm.path->origin; origin.is_in_worker) {
        if (blamed_.size() == kMostBlamed) blamed_.pop_front();
        blamed_.emplace_back(CallId::of(origin.call), arrived->serial);
      }
      if (harm.path->origin.get() != arrived) search_.drop_hints_for(*harm.path->origin);
      Finding finding = finding_for(harm);
      if (dumps_ && finding.certain) finding.dump = dump_request_for(*harm.path);
      report_always(std::move(finding));
    }
  }

  // A loop that skips bad batches may get several with the same statistics.
  [[nodiscard]] std::vector<WorkerOutput> unused(std::vector<WorkerOutput> outputs,
                                                 const Origin& arrived) const {
    for (const auto& [call, arrival] : blamed_) {
      const auto used = std::ranges::find(outputs, call, [](const WorkerOutput& output) {
        return CallId::of(output.taint->origin->call);
      });
      if (used != outputs.end() && arrival != arrived.serial) outputs.erase(used);
    }
    return outputs;
  }

  NanSearch search_;
  std::optional<OriginDumps> dumps_;
  std::deque<Blame> blamed_;
  std::vector<NanSearch::Outcome> outcomes_;  // of the job's processes that met any NaN or Inf
};

}  // namespace
}  // namespace nan

extern constexpr RuleInfo kNanRule{.name = "nan",
                                   .page = kNanPage,
                                   .needs = {.details = {.stats = {.summary = true}, .where = true},
                                             .start_times = true,
                                             .input_stats = true,
                                             .explanations = true,
                                             .wants_name_of = nan::has_nan},
                                   .make = make<nan::Nan>,
                                   .without_where = "a NaN that only reaches the loss is missed",
                                   .spans_cells = true};

}  // namespace simple_trace::rules
