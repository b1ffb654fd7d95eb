#include "rules/nan/loss_scaler.h"

#include <utility>

#include "check/rule.h"

namespace simple_trace::rules::nan {

bool may_come_from_scaling(const Origin& origin) {
  const Phase phase = origin.call.where.phase;
  const auto& results = origin.whole_call->results;
  const bool scales_loss = origin.overflow && origin.call.op->has(Fact::Mul) && !results.empty() &&
                           results[0].tensor.shape.empty();
  // A graph or an extension writes gradients unseen, so a later op is the first to show them.
  const bool is_unseen_gradient = origin.call.op->has(Fact::ChecksScaledGradients) ||
                                  (origin.replay && origin.replay->where.phase == Phase::Backward);
  return phase == Phase::Backward || origin.kind == Origin::Kind::Received || scales_loss ||
         is_unseen_gradient;
}

std::optional<Harm> LossScaler::add(const Call& call, const TaintTracker& tracker) {
  constexpr int kMostSkipsFromDefaultScale = 16;
  if (call.op->has(Fact::ChecksScaledGradients)) {
    for (const Value& result : call.results) {
      const Taint taint = TaintTracker::best(tracker.taints_of(result.tensor));
      if (!taint) continue;
      skipped_through_ = tracker.newest_origin();
      if (!in_step_ || taint->origin->serial < in_step_->origin->serial) in_step_ = taint;
    }
  }
  if (!call.op->has(Fact::UpdatesLossScale)) return std::nullopt;
  const Taint taint = std::exchange(in_step_, {});
  skips_in_a_row_ = taint ? skips_in_a_row_ + 1 : 0;
  still_skipping_.reset();
  if (skips_in_a_row_ <= kMostSkipsFromDefaultScale) return std::nullopt;
  Harm harm{taint, fmt::format("has made the loss scaler skip {} steps in a row", skips_in_a_row_),
            call};
  const TensorInfo* scale = model::tensor_in(call.results, 0);
  const bool magnifies =
      scale == nullptr || !scale->stats.summary || scale->stats.summary->max >= 1;
  // Some gradients overflow unless the scale is far below 1.
  if (skips_in_a_row_ >= kPatience || (!magnifies && !taint->origin->overflow)) return harm;
  harm.doubt = Doubt::HighLossScale;
  still_skipping_ = std::move(harm);
  return std::nullopt;
}

}  // namespace simple_trace::rules::nan
