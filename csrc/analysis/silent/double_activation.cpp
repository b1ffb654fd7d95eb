// Probabilities are given to a loss that expects logits, and so applies the same function again.

#include <spdlog/fmt/fmt.h>

#include <set>

#include "analysis/silent/rule.h"
#include "format/report.h"

namespace simple_trace::analysis::silent {
namespace {

class DoubleActivation final : public Rule {
 public:
  using Rule::Rule;

  void forget(uint64_t storage) override { marks_.forget(storage); }

  void ran_forward(const Call& call) override {
    const Op& op = *call.op;
    if (marks_.empty() && !op.has(Fact::Softmax, Fact::Sigmoid)) return;
    std::optional<Mark> mark;
    const Mark* input =
        marks_.find(flow::tensor_in(call.arguments, op.has(Fact::CopiesInto) ? 1 : 0));
    if (op.has(Fact::Softmax, Fact::Sigmoid)) {
      mark = {std::make_shared<Call>(call.head())};
    } else if (op.has(Fact::Joins)) {
      mark = mark_of_all(call);
    } else if (input != nullptr &&
               (op.is(Op::kView) ||
                op.has(Fact::Copies, Fact::Clones, Fact::CopiesIfNeeded, Fact::PicksSome))) {
      mark = *input;
    } else if (input != nullptr) {
      const bool is_softmax = input->activation->op->has(Fact::Softmax);
      if (input->is_logged ? op.has(Fact::PicksLogProbabilities)
                           : op.has(is_softmax ? Fact::CrossEntropy : Fact::TakesBinaryLogits))
        report(*input->activation, call);
      if (is_softmax && !input->is_logged && op.has(Fact::LogSoftmax))
        mark = {input->activation, true};
    }
    marks_.set_results(call, mark);
  }

 private:
  struct Mark {
    std::shared_ptr<const Call> activation;
    bool is_logged = false;  // log_softmax has done the first half of a cross-entropy
  };

  std::optional<Mark> mark_of_all(const Call& call) {
    std::optional<Mark> mark;
    for (const Value& argument : call.arguments) {
      if (argument.kind != Value::Kind::Tensor) continue;
      const Mark* one = marks_.find(argument);
      if (one == nullptr) return std::nullopt;
      mark = *one;
    }
    return mark;
  }

  void report(const Call& activation, const Call& loss) {
    if (!reported_.emplace(activation.where.site, loss.where.site).second) return;
    const std::string_view function = activation.op->has(Fact::Softmax) ? "softmax" : "sigmoid";
    Finding finding = finding_at(
        "double_activation", true,
        fmt::format(
            "A {0} is applied twice: {1} is given its result, but the loss applies a {0} itself",
            function, op_title(loss)),
        loss);
    add_related(finding, function, activation);
    const TensorInfo& input = loss.arguments[0].tensor;
    if (const values::Summary* figures = training().figures_of(input);
        figures != nullptr && !loss.op->has(Fact::PicksLogProbabilities))
      finding.add("logits",
                  fmt::format("all lie between {:.3g} and {:.3g}", figures->min, figures->max));
    finding.add("fix", fmt::format("Give the loss the scores from before the {}.", function));
    report_with_dump(std::move(finding));
  }

  Marks<Mark> marks_;
  std::set<std::pair<const Site*, const Site*>> reported_;
};

}  // namespace

std::unique_ptr<Rule> make_double_activation(Run& run) {
  return std::make_unique<DoubleActivation>(run);
}

}  // namespace simple_trace::analysis::silent
