// Probabilities are given to a loss that expects logits, and so applies the same function again.

#include <spdlog/fmt/fmt.h>

#include <set>

#include "report/report.h"
#include "rules/silent/rule.h"

namespace simple_trace::analysis::silent {
namespace {

class DoubleActivation final : public Rule {
 public:
  using Rule::Rule;

  void forget(uint64_t storage) override {
    marks_.forget(storage);
    if (parts_.storage == storage) parts_ = {};
  }

  void ran_forward(const Call& call) override {
    const Op& op = *call.op;
    if (marks_.empty() && parts_.elements == 0 && !op.has(Fact::Softmax, Fact::Sigmoid)) return;
    std::optional<Mark> mark;
    Mark* input = mark_on(model::tensor_in(call.arguments, op.has(Fact::CopiesInto) ? 1 : 0));
    if (op.has(Fact::Softmax, Fact::Sigmoid)) {
      mark = {std::make_shared<Call>(call.head()), classes_of(call)};
    } else if (input != nullptr && op.has(Fact::EndsConversion)) {
      input->may_have_changed = call.where.label.text() != kPrintingLabel;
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
        report(*input, call);
      if (is_softmax && !input->is_logged && op.has(Fact::LogSoftmax))
        mark.emplace(*input).is_logged = true;
    }
    marks_.set_results(call, mark);
    note_part(call, op.has(Fact::CopiesInto) ? mark : std::nullopt);
  }

 private:
  struct Mark {
    std::shared_ptr<const Call> activation;
    int64_t classes = 0;            // over which a softmax was taken
    bool may_have_changed = false;  // through numpy
    bool is_logged = false;         // log_softmax has done the first half of a cross-entropy
  };

  // A recurrent model may fill its output a row at a time.
  void note_part(const Call& call, const std::optional<Mark>& mark) {
    const TensorInfo* part = model::tensor_in(call.results, 0);
    if (part == nullptr || call.op->is(Op::kView)) return;
    if (!mark || part->fills_storage) {
      const bool is_renewed =
          part->written || !model::ArgumentStorages(call).contains(part->storage);
      if (is_renewed && parts_.storage == part->storage) parts_ = {};
      return;
    }
    if (parts_.storage != part->storage) parts_ = {part->storage};
    parts_.elements += part->elements();
    parts_.mark = *mark;
  }

  Mark* mark_on(const TensorInfo* tensor) {
    const bool is_filled = tensor != nullptr && parts_.elements > 0 &&
                           tensor->storage == parts_.storage && tensor->fills_storage &&
                           tensor->elements() == parts_.elements;
    return is_filled ? &parts_.mark : marks_.find(tensor);
  }

  static int64_t classes_of(const Call& softmax) {
    const Values& arguments = softmax.arguments;
    if (arguments.size() < 2 || arguments[1].kind != Value::Kind::Int) return 0;
    const std::vector<int64_t>& shape = arguments[0].tensor.shape;
    const int64_t dimension =
        arguments[1].integer + (arguments[1].integer < 0 ? std::ssize(shape) : 0);
    return dimension >= 0 && dimension < std::ssize(shape) ? shape[dimension] : 0;
  }

  std::optional<Mark> mark_of_all(const Call& call) {
    std::optional<Mark> mark;
    for (const Value& argument : call.arguments) {
      if (argument.kind != Value::Kind::Tensor) continue;
      const Mark* one = mark_on(&argument.tensor);
      if (one == nullptr) return std::nullopt;
      mark = *one;
    }
    return mark;
  }

  void report(const Mark& mark, const Call& loss) {
    const Call& activation = *mark.activation;
    const TensorInfo& input = loss.arguments[0].tensor;
    // One class's probability may be meant as each candidate's score.
    const bool has_other_classes = mark.classes != 0 && !input.shape.empty() &&
                                   input.shape[input.shape.size() > 1 ? 1 : 0] != mark.classes;
    if (!reported_.emplace(activation.where.site, loss.where.site).second) return;
    const std::string_view function = activation.op->has(Fact::Softmax) ? "softmax" : "sigmoid";
    Finding finding = finding_at(
        "double_activation", !has_other_classes && !mark.may_have_changed,
        fmt::format(
            "A {0} is applied twice: {1} is given its result, but the loss applies a {0} itself",
            function, op_title(loss)),
        loss);
    add_related(finding, function, activation);
    if (const stats::Summary* stats = training().stats_of(input);
        stats != nullptr && !loss.op->has(Fact::PicksLogProbabilities))
      finding.add("logits",
                  fmt::format("all lie between {:.3g} and {:.3g}", stats->min, stats->max));
    if (!finding.certain)
      finding.add("but", has_other_classes
                             ? "the two are over different classes"
                             : "numpy has been given the values, and may have changed them");
    finding.add("fix", fmt::format("Give the loss the scores from before the {}.", function));
    report_with_dump(std::move(finding));
  }

  Marks<Mark> marks_{run()};
  struct {
    uint64_t storage = 0;
    double elements = 0;
    Mark mark{};
  } parts_;  // of the tensor that is being filled
  std::set<std::pair<const Site*, const Site*>> reported_;
};

}  // namespace

std::unique_ptr<Rule> make_double_activation(Run& run) {
  return std::make_unique<DoubleActivation>(run);
}

}  // namespace simple_trace::analysis::silent
