#include "check/rule.h"

namespace simple_trace::rules {

constexpr std::string_view kFp16RangePage = R"page(## fp16_range

A result would overflow if the model ran in float16.

### Faulty

```python
import torch

scores = torch.ones(3) * 1e5
```

### Corrected

```diff
-scores = torch.ones(3) * 1e5
+scores = torch.ones(3) * 1e4
```

### When it may be wrong

The model may never be meant to run in float16.
)page";

class Fp16Range final : public Rule {
 public:
  explicit Fp16Range(const Context& context) : Rule(context) {
    subscribe(events().computed, &Fp16Range::check_result);
  }

 private:
  void check_result(const Call& call) {
    const TensorInfo* result = model::tensor_in(call.results, 0);
    if (result == nullptr || !model::is_floating_point(*result)) return;
    if (const auto& stats = result->stats.summary; stats && stats->max > 65504)
      report(finding_at(/*certain=*/false, op_title(call) + " is too large for float16", call));
  }
};

extern constexpr RuleInfo kFp16Range{
    .name = "fp16_range", .page = kFp16RangePage, .needs = kNeedsStats, .make = make<Fp16Range>};

}  // namespace simple_trace::rules
