#include "base/mix.h"
#include "check/rule.h"
#include "event/digest.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kMissingEvalPage = R"page(## missing_eval

A model is evaluated with its dropout or batch statistics switched on.

One line calls a model in which a dropout or a batch norm runs as in training. The program reads
values that come from it, and none of them ever reaches a backward pass. The scores are then worse
than the model deserves, and depend on chance or on the rest of the batch. The hint says whether
`eval()` was not called, or was called and did not reach that op, as happens with `F.dropout(x)`.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.randn(12, 8, 4):
    optimizer.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    optimizer.step()
with torch.no_grad():
    print(model(x).mean().item())
```

### Corrected

```diff
+model.eval()
 with torch.no_grad():
```

### When it may be wrong

Dropout may be meant to stay on. The rule says nothing if one batch is run five times in a row or
the variance of the results is taken, as in Monte Carlo dropout, or if a layer of a model in eval
mode has been set back to training. Nor does it report a model whose weights are still random.
)page";

class MissingEval final : public Rule {
 public:
  explicit MissingEval(const Context& context) : Rule(context) {
    subscribe(events().layer_ran, &MissingEval::layer_ran);
    subscribe(events().ran_forward, &MissingEval::ran_forward);
    subscribe(events().computed, &MissingEval::computed);
    subscribe(events().backward_began, &MissingEval::backward_began);
    subscribe(events().finished, &MissingEval::finish);
  }

 private:
  static constexpr size_t kMostLines = 64;  // one bit for each
  static constexpr int kFewestSamples = 5;

  // A line that calls a model in training mode, with gradients on or off.
  struct Line {
    TrainingEvent model_call;
    bool is_graph_off;
    Call op;         // the first that was in training mode
    Call read{};     // the first that gave the program a value
    int passes = 0;  // of that op
  };

  void layer_ran(const model::Layer& layer) {
    latest_weight_ = layer.weight.storage;
    if (!layer.is_first || marks_.empty()) return;
    uint64_t batch = training().values().fingerprint_of(layer.input);
    if (batch == 0) batch = extend_hash(mix(run().storages.id_of(layer.input)), layer.input.offset);
    repeats_ = std::exchange(batch_, batch) == batch ? repeats_ + 1 : 0;
  }

  void ran_forward(const Call& call) {
    const uint64_t own = call.is_in_training_mode().value_or(false) ? mark_for(call) : 0;
    if (own == 0 && marks_.empty()) [[likely]]
      return;
    const uint64_t marks = own | marks_on(call.arguments);
    if (call.op->has(Fact::Variance)) excuse(marks);
    if (marks != 0 && call.op->has(Fact::Syncs, Fact::EndsConversion)) note_read(marks, call);
    if (own == 0 && model::gives_view(call)) return;
    for (const Value& result : call.results) {
      if (!model::has_storage(result)) continue;
      (marks & open_) != 0 ? marks_.set(result.tensor, marks) : marks_.erase(result.tensor);
    }
  }

  // A backward op reads what its forward op saved, even if backward() was given no loss.
  void computed(const Call& call) {
    if (!marks_.empty() && model::is_backward(call)) excuse(marks_on(call.arguments));
  }

  void backward_began(const model::BackwardPass& pass) {
    for (const model::Loss& loss : pass.losses) excuse(marks_on(loss.call.arguments));
    repeats_ = 0;
  }

  uint64_t mark_for(const Call& call) {
    const TrainingEvent& model_call = training().model_call();
    const bool is_switched_on_by_hand = model_call.has(TrainingEvent::kModelIsInEval) &&
                                        !model_call.has(TrainingEvent::kLayerIsInEval);
    if (is_switched_on_by_hand || call.where.site->module.empty()) return 0;
    const bool is_graph_off = training().is_graph_off();
    auto line = std::ranges::find_if(lines_, [&](const Line& known) {
      return known.model_call.at.where.site == model_call.at.where.site &&
             known.is_graph_off == is_graph_off;
    });
    if (line == lines_.end()) {
      const bool is_untrained = latest_weight_ == 0
                                    ? training().steps() == 0
                                    : training().values().writer_of(latest_weight_).is_random;
      if (is_untrained) return 0;
      if (lines_.size() == kMostLines) {
        run().coverage.skip(context().name, table_was_full(kMostLines, "lines that call a model"));
        return 0;
      }
      open_ |= uint64_t{1} << lines_.size();
      line = lines_.insert(line, {model_call, is_graph_off, call.head()});
    }
    const uint64_t mark = open_ & (uint64_t{1} << (line - lines_.begin()));
    if (repeats_ + 1 >= kFewestSamples) excuse(mark);
    // In a server, nothing else would ever decide it.
    if (mark != 0 && line->op.where.site == call.where.site && ++line->passes >= kPatience &&
        (training().steps() >= kPatience || !training().has_optimizer()))
      judge(mark);
    return mark & open_;
  }

  uint64_t marks_on(const Values& arguments) {
    uint64_t marks = 0;
    for (const Value& argument : arguments) {
      if (const uint64_t* own = marks_.find(argument)) marks |= *own;
    }
    return marks & open_;
  }

  void note_read(uint64_t marks, const Call& call) {
    for (size_t i = 0; i < lines_.size(); ++i) {
      if ((marks >> i) % 2 == 1 && lines_[i].read.op == nullptr) lines_[i].read = call.head();
    }
  }

  void excuse(uint64_t marks) {
    open_ &= ~marks;
    if (open_ == 0) marks_.clear();
  }

  void finish() {
    // The backward pass may be what failed to come.
    if (!run().has_failed()) judge(open_);
  }

  void judge(uint64_t marks) {
    for (size_t i = 0; i < lines_.size(); ++i) {
      const Line& line = lines_[i];
      const bool may_train_later =
          !line.is_graph_off && training().has_optimizer() && run().last_backward().op == nullptr;
      if ((marks >> i) % 2 == 0 || line.read.op == nullptr || may_train_later) continue;
      excuse(uint64_t{1} << i);
      report_line(line);
    }
  }

  void report_line(const Line& line) {
    const bool is_in_eval = line.model_call.has(TrainingEvent::kLayerIsInEval);
    Finding finding = finding_at(
        false,
        fmt::format("{} is evaluated with {}, {}", root_of(line.op.where.site->module),
                    line.op.op->has(Fact::BatchNorm) ? "each batch's own statistics" : "dropout on",
                    is_in_eval ? "although it is in eval mode" : "because it is in training mode"),
        line.op);
    add_model_call(finding, line.model_call);
    add_related(finding, "read", line.read);
    finding.add("measured",
                fmt::format("{} ran as in training in {} pass{} that led to no backward pass",
                            op_title(line.op), line.passes, line.passes == 1 ? "" : "es"));
    finding.add("fix", is_in_eval
                           ? "Make the op follow self.training, or use a layer that is registered "
                             "in __init__."
                           : "Call eval() on the model before evaluating it, and train() after.");
    report(std::move(finding));
  }

  std::vector<Line> lines_;
  uint64_t open_ = 0;  // the lines that are neither excused nor reported
  model::StorageSlot<uint64_t> marks_{run().storages};  // the lines that each value comes from
  uint64_t latest_weight_ = 0;                          // its storage
  uint64_t batch_ = 0;
  int repeats_ = 0;  // of that batch, with no backward pass between
};

}  // namespace

extern constexpr RuleInfo kMissingEval{.name = "missing_eval",
                                       .page = kMissingEvalPage,
                                       .needs = kNeedsTraining,
                                       .make = make<MissingEval>};

}  // namespace simple_trace::rules
