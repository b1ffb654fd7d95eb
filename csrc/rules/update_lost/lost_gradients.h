#pragma once

#include "check/rule.h"

namespace simple_trace::rules {

// A cast to float16 in the backward pass flushes most of a gradient to zero.
class LostGradients final : public Rule {
 public:
  explicit LostGradients(const Context& context) : Rule(context) {
    subscribe(events().backward_began, &LostGradients::backward_began);
    subscribe(events().computed, &LostGradients::computed);
    subscribe(events().gradient_arrived, &LostGradients::gradient_arrived);
    subscribe(events().backward_ended, &LostGradients::backward_ended);
  }

 private:
  static constexpr size_t kMostCasts = 100'000;
  static constexpr double kLeastShareOfGradient = 0.5;
  // Adam would ignore a smaller gradient in float32 too.
  static constexpr double kNegligibleNorm = 1e-10;

  void backward_began(const model::BackwardPass& pass) {
    is_scaled_ |= std::ranges::any_of(pass.losses, &model::Loss::is_scaled);
  }

  void computed(const Call& call) {
    if (call.where.phase != Phase::Backward) return;
    const auto* marked = std::ranges::find_if(
        call.arguments, [&](const Value& one) { return marks_.find(one) != nullptr; });
    if (marked != call.arguments.end()) return marks_.set_results(call, *marks_.find(*marked));
    const TensorInfo* input = model::tensor_in(call.arguments, 0);
    const TensorInfo* result = model::tensor_in(call.results, 0);
    if (!call.op->has(Fact::Casts) || input == nullptr || result == nullptr ||
        result->dtype.text() != "float16")
      return;
    const stats::Summary* before = training().stats_of(*input);
    const auto& after = result->stats.summary;
    if (before == nullptr || !after || !after->all_finite() || !(before->norm > 0)) return;
    empty_if_full(casts_, kMostCasts, "casts to float16", run().coverage);
    // One line may cast several gradients, of which only some are tiny.
    auto& [losses, has_held] =
        casts_[{call.where.site, result->shape.empty() ? 0 : result->shape.back()}];
    if (losses >= kTimesToReport) return;
    losses = after->norm < kLeastShareOfGradient * before->norm ? losses + 1 : 0;
    has_held |= losses == 0;
    if (losses < kTimesToReport || has_reported_) return;
    marks_.set(*result, true);
    if (!cast_) cast_ = {call, *before, has_held || before->norm < kNegligibleNorm};
  }

  void gradient_arrived(model::Parameter& parameter, const TrainingEvent& seen,
                        bool /*accumulated*/) {
    if (marks_.find(seen.gradient.storage) != nullptr) affected_.push_back(parameter.name);
  }

  // It waits until now to learn which parameters lie behind the cast.
  void backward_ended() {
    marks_.clear();
    const std::vector<Symbol> names = std::exchange(affected_, {});
    if (!cast_) return;
    const auto [call, before, may_be_done] = *std::exchange(cast_, {});
    const bool has_scaler = is_scaled_ || training().has_loss_scaler();
    Finding finding = finding_at(
        !has_scaler && !may_be_done,
        fmt::format(
            "A gradient vanishes in float16: {} has lost over half of its norm {} times in a row",
            op_title(call), kTimesToReport),
        call);
    finding.add("measured",
                fmt::format("its norm fell from {:.3g} to {:.3g}; its largest magnitude "
                            "was {:.3g}, and float16 ends at 6e-08",
                            before.norm, call.results[0].tensor.stats.summary->norm,
                            stats::largest_magnitude(before)));
    if (names.size() == 1) finding.add("affects", names.front().text());
    add_parameters(finding, names);
    if (may_be_done) finding.add("but", "this term of the loss may have nothing left to learn");
    finding.add("fix", has_scaler ? "Raise the loss scale or this term's weight, or use bfloat16."
                                  : "Scale the loss with torch.amp.GradScaler, or use bfloat16.");
    has_reported_ = finding.certain;
    report(std::move(finding));
  }

  struct History {
    int losses = 0;  // in a row
    bool has_held = false;
  };
  struct Cast {
    Call call;
    stats::Summary input;
    bool may_be_done;
  };

  std::map<std::pair<const Site*, int64_t>, History> casts_;
  std::optional<Cast> cast_;  // the first to report in this pass
  model::StorageSlot<bool> marks_{run().storages};
  std::vector<Symbol> affected_;
  bool is_scaled_ = false;
  bool has_reported_ = false;
};

}  // namespace simple_trace::rules
