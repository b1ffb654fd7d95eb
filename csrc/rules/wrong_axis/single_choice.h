#pragma once

#include <set>

#include "check/rule.h"
#include "report/value_text.h"

namespace simple_trace::rules {

// A binary classifier with one output is scored as if it had one for each class.
class SingleChoice final : public Rule {
 public:
  explicit SingleChoice(const Context& context) : Rule(context) {
    subscribe(events().ran_forward.of(Fact::Loss, Fact::Chooses, Fact::ChoosesIfItGivesIndices),
              &SingleChoice::ran_forward);
  }

 private:
  void ran_forward(const Call& call) {
    if (call.op->has(Fact::Loss) && model::tensor_in(call.arguments, 0) != nullptr) {
      const std::vector<int64_t>& shape = call.arguments[0].tensor.shape;
      trains_one_output_ = shape.size() == 1 || (shape.size() > 1 && shape[1] == 1);
    }
    if (!trains_one_output_ || call.op->has(Fact::Loss)) return;
    const std::optional<size_t> dimension = model::dimension_of(call);
    if (dimension != 1) return;
    const TensorInfo& scores = call.arguments[0].tensor;
    if (scores.shape[1] != 1 || !model::is_floating_point(scores) ||
        !call.where.site->module.empty() || !is_users(*call.where.site) ||
        !reported_.insert(call.where.site).second)
      return;
    Finding finding = finding_at(
        false, op_title(call) + " chooses among a single score, so its index is always 0", call);
    finding.add("measured",
                fmt::format("it runs over dimension 1 of the shape {}", shape_text(scores)));
    finding.add(
        "fix", "Compare a single score with a threshold: 0 for a logit, or 0.5 for a probability.");
    report(std::move(finding));
  }

  bool trains_one_output_ = false;
  std::set<const Site*> reported_;
};

}  // namespace simple_trace::rules
