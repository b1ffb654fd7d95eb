#include "rules/wrong_axis/scrambling_reshape.h"
#include "rules/wrong_axis/sequence_axis.h"
#include "rules/wrong_axis/single_choice.h"
#include "rules/wrong_axis/softmax_axis.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kWrongAxisPage = R"page(## wrong_axis

An op works along the wrong dimension.

The shapes fit, so nothing raises, but samples, positions or classes are mixed up. Each of these is
a hint:

- a softmax goes to a loss that picks classes along another dimension, or it normalises over the
  samples and goes straight to a loss;
- attention's softmax is not over the dimension that the next product sums;
- a softmax or an `argmax` of a layer's scores is over a dimension of length 1, and so is constant;
- a recurrent layer or attention takes the samples for positions, as without `batch_first`;
- a table of positions is sliced by the size of the batch, and so gives each sample one position;
- `view` or `reshape` only reorders the sizes, which scrambles the values where `permute` would move
  them.

### Faulty

```python
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for x in torch.randn(30, 32, 6):
    optimizer.zero_grad()
    scores = model(x).log_softmax(0)
    nn.functional.nll_loss(scores, x[:, :4].argmax(1)).backward()
    optimizer.step()
```

### Corrected

```diff
-    scores = model(x).log_softmax(0)
+    scores = model(x).log_softmax(1)
```

### When it may be wrong

A loss may be meant to compare the samples of a batch, and a reshape may reorder sizes by
coincidence. Attention pooling and attention to a single key are not reported, and nor is a reshape
in an installed package.
)page";

}  // namespace

extern constexpr RuleInfo kWrongAxis{
    .name = "wrong_axis",
    .page = kWrongAxisPage,
    .needs = kNeedsTraining,
    .make = make<All<SoftmaxAxis, SequenceAxis, ScramblingReshape, SingleChoice>>,
    .prevents_learning = true};

}  // namespace simple_trace::rules
