#include "analysis/nan/search.h"

#include <algorithm>
#include <utility>

#include "analysis/flow/operands.h"

namespace simple_trace::analysis {
namespace {

constexpr int kMostSkipsInARow = 16;
constexpr size_t kMaxSentKept = 1000;
constexpr size_t kMaxUndecided = 16;
constexpr size_t kMaxOriginSites = 1000;
constexpr size_t kMaxHarms = 1000;

const TensorInfo* first_tensor(const Values& values) {
  const auto found = std::ranges::find(values, Value::Kind::Tensor, &Value::kind);
  return found != values.end() ? &found->tensor : nullptr;
}

bool is_lost_to_device_error(const Value& value) {
  return value.kind == Value::Kind::Tensor && value.tensor.figures.gap == values::Gap::DeviceError;
}

// The program may read a mask or a placeholder, or keep one in a parameter, as long as no op has
// turned it into another kind of non-finite value.
Taint unintended(TaintTracker::Taints taints) {
  for (Taint& taint : taints) {
    if (taint && taint->origin->kind == Origin::Kind::Deliberate && !taint->changed_kind)
      taint = nullptr;
  }
  return TaintTracker::best(taints);
}

// Whether a smaller loss scale might have avoided it.
bool may_come_from_scaling(const Origin& origin) {
  const Phase phase = origin.call.where.phase;
  const auto& results = origin.whole_call->results;
  const bool scales_loss = origin.overflow && origin.call.op->has(Fact::Mul) && !results.empty() &&
                           results[0].tensor.shape.empty();
  return phase == Phase::Backward || origin.kind == Origin::Kind::Received || scales_loss;
}

}  // namespace

NanSearch::NanSearch()
    : tracker_({.on_origin =
                    [this](const Origin& origin) {
                      newest_origin_ = origin.serial;
                      // Past the limit, an origin is still reported if it does harm.
                      if (origin_sites_.size() >= kMaxOriginSites &&
                          !origin_sites_.contains(key_of(origin)))
                        return;
                      OriginSite& site = origin_sites_[key_of(origin)];
                      if (site.times++ == 0) site.first = origin;
                    },
                .was_reported =
                    [this](const Origin& origin) {
                      const auto site = origin_sites_.find(key_of(origin));
                      return site != origin_sites_.end() && site->second.harmful;
                    }}) {}

NanSearch::SiteKey NanSearch::key_of(const Origin& origin) {
  const Where& where = origin.call.where;
  return {origin.call.op->name.id(), where.site->file.id(), where.site->line, where.phase};
}

TaintTracker::Context NanSearch::context_of(const Call& call) {
  return {call, nesting_.outermost(call)};
}

void NanSearch::call_into(const Call& call) {
  tracker_.begin(call);
  if (nesting_.begin(call) != flow::Owner::Program) return;
  if (call.depth == 0) {
    judge_root(call);
    if (!undecided_.empty() && undecided_.front().at.where.step != call.where.step) finish();
  }
  if (call.op->is(Op::kCollective) && call.op->is(Op::kTorchKernel)) {
    const Exchange exchange = tracker_.next_exchange(call.where.step);
    if (const Taint taint = tracker_.exchange(context_of(call))) sent_[exchange] = taint;
    // Drop one from the middle. The earliest are needed, because a search across ranks ends there.
    if (sent_.size() > kMaxSentKept) sent_.erase(std::next(sent_.begin(), kMaxSentKept / 2));
  } else {
    tracker_.prepare(context_of(call));
  }
}

void NanSearch::step_out(const Call& call) {
  tracker_.end(call);
  const flow::Owner owner = nesting_.end(call);
  if (owner == flow::Owner::Backend) tracker_.lose_sight_of(call.results);
  if (owner != flow::Owner::Program) return;
  const TaintTracker::Context context = context_of(call);
  judge_reading(context);
  tracker_.propagate(context);
  judge_writing(call);
  follow_scaler(call);
}

// backward() first calls ones_like on the loss. That call counts as harm only if a backward op
// follows.
void NanSearch::judge_root(const Call& call) {
  if (!possible_root_) return;
  const bool in_backward =
      call.where.phase == Phase::Backward || call.where.phase == Phase::Recompute;
  if (!in_backward &&
      (call.thread != possible_root_->at.thread || call.op->has(Fact::StartsBackward)))
    return;
  const Harm root = *std::exchange(possible_root_, {});
  if (in_backward) harm_unless_skipped(root.trail, root.what, root.at);
}

void NanSearch::judge_reading(const TaintTracker::Context& context) {
  const Call& call = context.call;
  if (call.raised && call.op->is(Op::kView | Op::kDelegates)) return;
  // A device error loses the figures of every op from the failing one on, so the first such op
  // failed.
  const bool stops_device = !device_failed_ && !call.op->is(Op::kView | Op::kDelegates) &&
                            std::ranges::any_of(call.results, is_lost_to_device_error);
  device_failed_ |= stops_device;
  if (call.raised || stops_device) {
    for (const Value& argument : call.arguments) {
      if (argument.kind != Value::Kind::Tensor) continue;
      if (const Taint taint = unintended(tracker_.read(context, argument.tensor))) {
        return note_harm(taint,
                         call.raised ? "goes into an op that raises: " + std::string(call.message())
                                     : "goes into the op at which the device failed",
                         call);
      }
    }
    if (call.raised) return;
  }
  const TensorInfo* input = call.op->is(Op::kExamines) ? first_tensor(call.arguments) : nullptr;
  const bool is_read = flow::hands_values_to_program(call);
  if (input == nullptr || (call.op->has(Fact::EndsConversion) && !is_read)) return;
  const TaintTracker::Taints taints = tracker_.read(context, *input);
  if (call.op->has(Fact::StartsBackward)) {
    const Taint taint = TaintTracker::best(taints);
    if (taint && call.depth == 0)
      possible_root_ = {taint, "reaches the loss that backward() starts from", call};
  } else if (is_read) {
    if (const Taint taint = unintended(taints))
      harm_unless_skipped(taint, "is read by the program", call);
  } else if (const Taint taint = unintended({taints[kNan]})) {
    harm_unless_skipped(taint, "decides an order or a choice", call);
  }
}

void NanSearch::judge_writing(const Call& call) {
  if (call.op->is(Op::kView | Op::kAllocation | Op::kCollective | Op::kDelegates)) return;
  for (const Value& result : call.results) {
    const TensorInfo& tensor = result.tensor;
    if (result.kind != Value::Kind::Tensor || !tensor.written || !tensor.figures.summary ||
        tensor.figures.summary->all_finite()) {
      continue;
    }
    const bool statistics = result.name.text().starts_with("running_");
    const Taint taint = statistics || tracker_.is_trainable(tensor)
                            ? unintended(tracker_.taints_of(tensor))
                            : nullptr;
    if (taint)
      note_harm(taint,
                statistics ? "reaches a norm layer's " + std::string(result.name.text())
                           : "reaches a parameter",
                call);
  }
}

void NanSearch::follow_scaler(const Call& call) {
  if (call.op->has(Fact::ChecksScaledGradients)) {
    for (const Value& result : call.results) {
      const Taint taint = result.kind == Value::Kind::Tensor
                              ? TaintTracker::best(tracker_.taints_of(result.tensor))
                              : nullptr;
      if (!taint) continue;
      skipped_through_ = newest_origin_;
      if (!overflow_in_step_ || taint->origin->serial < overflow_in_step_->origin->serial)
        overflow_in_step_ = taint;
    }
  } else if (call.op->has(Fact::UpdatesLossScale)) {
    const Taint taint = std::exchange(overflow_in_step_, {});
    skips_in_a_row_ = taint ? skips_in_a_row_ + 1 : 0;
    if (skips_in_a_row_ > kMostSkipsInARow) {
      note_harm(
          taint,
          "has made the loss scaler skip " + std::to_string(skips_in_a_row_) + " steps in a row",
          call);
    }
  }
}

bool NanSearch::was_skipped(const Origin& origin) const {
  return may_come_from_scaling(origin) && origin.serial <= skipped_through_;
}

void NanSearch::harm_unless_skipped(const Taint& taint, std::string what, const Call& at) {
  if (!may_come_from_scaling(*taint->origin)) return note_harm(taint, std::move(what), at);
  if (!was_skipped(*taint->origin) && undecided_.size() < kMaxUndecided) {
    undecided_.push_back({taint, std::move(what), at});
  }
}

void NanSearch::finish() {
  for (Harm& harm : std::exchange(undecided_, {})) {
    if (!was_skipped(*harm.trail->origin)) note_harm(harm.trail, std::move(harm.what), harm.at);
  }
}

void NanSearch::note_harm(const Taint& taint, std::string what, const Call& at) {
  if (std::exchange(origin_sites_[key_of(*taint->origin)].harmful, true)) return;
  // Leave out mere consequences: once a run has blown up everything in it overflows, and a bad loss
  // gives bad gradients.
  const Origin& origin = *taint->origin;
  const bool follows = !harms_.empty() &&
                       (origin.overflow || (origin.call.where.phase == Phase::Backward &&
                                            origin.call.where.step == harms_.back().at.where.step));
  if (!follows && harms_.size() < kMaxHarms) harms_.push_back({taint, std::move(what), at});
}

std::vector<const NanSearch::OriginSite*> NanSearch::harmless() const {
  std::vector<const OriginSite*> sites;
  for (const auto& [key, site] : origin_sites_) {
    if (!site.harmful) sites.push_back(&site);
  }
  std::ranges::sort(sites, {}, [](const OriginSite* site) { return site->first.serial; });
  return sites;
}

}  // namespace simple_trace::analysis
