#include "analysis/nan/search.h"

#include <algorithm>
#include <utility>

#include "analysis/nan/cause.h"

namespace simple_trace::analysis {
namespace {

constexpr int kMostSkipsInARow = 16;
constexpr size_t kMaxSentKept = 1000;
constexpr size_t kMaxUndecided = 16;
constexpr size_t kMaxThreadsKept = 1000;
constexpr size_t kMaxOriginSites = 1000;
constexpr size_t kMaxFindings = 1000;

const TensorInfo* first_tensor(const Values& values) {
  const auto found = std::ranges::find(values, Value::Kind::Tensor, &Value::kind);
  return found != values.end() ? &found->tensor : nullptr;
}

bool is_lost_to_device_error(const Value& value) {
  return value.kind == Value::Kind::Tensor && value.tensor.figures.gap == values::Gap::DeviceError;
}

// Masks and placeholders may be looked at, and may sit in a parameter, as long as they stay as set.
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
  const bool scales_loss = origin.overflow && plain_name(*origin.call.op) == "mul" &&
                           !results.empty() && results[0].tensor.shape.empty();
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
                      OriginSite& place = origin_sites_[key_of(origin)];
                      if (place.times++ == 0) place.first = origin;
                    },
                .was_reported =
                    [this](const Origin& origin) {
                      const auto place = origin_sites_.find(key_of(origin));
                      return place != origin_sites_.end() && place->second.harmful;
                    }}) {}

NanSearch::SiteKey NanSearch::key_of(const Origin& origin) {
  const Where& where = origin.call.where;
  return {origin.call.op->name.id(), where.site->file.id(), where.site->line, where.phase};
}

TaintTracker::Context NanSearch::context_of(const Call& call) {
  const Call& outermost = threads_[call.thread].outermost;
  return {call, call.depth > 0 && outermost.op != nullptr ? &outermost : nullptr};
}

// Inside a kernel, half-filled buffers are no evidence: the kernel answers for its results. A
// collective likewise answers for what its backend's own threads do, which no Python line asks for.
bool NanSearch::is_private(const Thread& thread, const Call& call) const {
  return (thread.kernel_depth != 0 && call.depth >= thread.kernel_depth) ||
         (python_runs_collectives_ && call.where.phase == Phase::Forward &&
          call.where.site->file.empty());
}

void NanSearch::call_into(const Call& call) {
  if (threads_.size() > kMaxThreadsKept) {
    std::erase_if(threads_, [](const auto& entry) { return entry.second.outermost.op == nullptr; });
  }
  Thread& thread = threads_[call.thread];
  tracker_.begin_event(call.arguments);
  if (is_private(thread, call)) return;
  thread.kernel_depth = call.op->is(Op::kTorchKernel) ? call.depth + 1 : 0;
  if (call.depth == 0) {
    thread.outermost.op = call.op;
    thread.outermost.index = call.index;
    judge_root(call);
    if (!undecided_.empty() && undecided_.front().at.where.step != call.where.step) finish();
  }
  if (call.op->is(Op::kCollective) && call.op->is(Op::kTorchKernel)) {
    python_runs_collectives_ |= !call.where.site->file.empty();
    const Exchange exchange = tracker_.next_exchange(call.where.step);
    if (const Taint taint = tracker_.exchange(context_of(call))) sent_[exchange] = taint;
    // The first are kept, since that is where a search across ranks ends.
    if (sent_.size() > kMaxSentKept) sent_.erase(std::next(sent_.begin(), kMaxSentKept / 2));
  } else {
    tracker_.prepare(context_of(call));
  }
}

void NanSearch::step_out(const Call& call) {
  Thread& thread = threads_[call.thread];
  tracker_.begin_event(call.results);
  tracker_.forget(call.freed);
  if (is_private(thread, call)) {
    if (thread.kernel_depth == 0) tracker_.lose_sight_of(call.results);
    return;
  }
  thread.kernel_depth = 0;
  const TaintTracker::Context context = context_of(call);
  judge_reading(context);
  tracker_.propagate(context);
  judge_writing(call);
  follow_scaler(call);
  if (call.depth == 0) thread.outermost.op = nullptr;
}

// backward() begins by making ones like the loss.
void NanSearch::judge_root(const Call& call) {
  if (!possible_root_) return;
  const bool in_backward =
      call.where.phase == Phase::Backward || call.where.phase == Phase::Recompute;
  if (!in_backward &&
      (call.thread != possible_root_->at.thread || plain_name(*call.op) == "ones_like"))
    return;
  const Harm root = *std::exchange(possible_root_, {});
  if (in_backward) harm_unless_skipped(root.trail, root.harm, root.at);
}

void NanSearch::judge_reading(const TaintTracker::Context& context) {
  const Call& call = context.call;
  if (call.raised && call.op->is(Op::kView | Op::kDelegates)) return;
  // Of the ops whose figures a device's error has taken, the first is the one that failed.
  const bool stops_device = !device_failed_ && !call.op->is(Op::kView | Op::kDelegates) &&
                            std::ranges::any_of(call.results, is_lost_to_device_error);
  device_failed_ |= stops_device;
  if (call.raised || stops_device) {
    for (const Value& argument : call.arguments) {
      if (argument.kind != Value::Kind::Tensor) continue;
      if (const Taint taint = unintended(tracker_.read(context, argument.tensor))) {
        return harm(taint,
                    call.raised ? "goes into an op that raises: " + std::string(call.message())
                                : "goes into the op at which the device failed",
                    call);
      }
    }
    if (call.raised) return;
  }
  const TensorInfo* input = call.op->is(Op::kExamines) ? first_tensor(call.arguments) : nullptr;
  const std::string_view name = plain_name(*call.op);
  // numpy() and tolist(), and so print(), end with resolve_neg.
  if (input == nullptr || (name == "resolve_neg" && call.depth > 0)) return;
  const TaintTracker::Taints taints = tracker_.read(context, *input);
  if (name == "ones_like") {
    const Taint taint = TaintTracker::best(taints);
    if (taint && call.depth == 0)
      possible_root_ = {taint, "reaches the loss that backward() starts from", call};
  } else if (name == "local_scalar_dense" || name == "resolve_neg") {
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
      harm(taint,
           statistics ? "reaches a norm layer's " + std::string(result.name.text())
                      : "reaches a parameter",
           call);
  }
}

void NanSearch::follow_scaler(const Call& call) {
  const std::string_view name = call.op->name_without_overload();
  if (name == "aten::_amp_foreach_non_finite_check_and_unscale_") {
    for (const Value& result : call.results) {
      const Taint taint = result.kind == Value::Kind::Tensor
                              ? TaintTracker::best(tracker_.taints_of(result.tensor))
                              : nullptr;
      if (!taint) continue;
      skipped_through_ = newest_origin_;
      if (!overflow_in_step_ || taint->origin->serial < overflow_in_step_->origin->serial)
        overflow_in_step_ = taint;
    }
  } else if (name == "aten::_amp_update_scale_") {
    const Taint taint = std::exchange(overflow_in_step_, {});
    skips_in_a_row_ = taint ? skips_in_a_row_ + 1 : 0;
    if (skips_in_a_row_ > kMostSkipsInARow) {
      harm(taint,
           "has made the loss scaler skip " + std::to_string(skips_in_a_row_) + " steps in a row",
           call);
    }
  }
}

bool NanSearch::was_skipped(const Origin& origin) const {
  return may_come_from_scaling(origin) && origin.serial <= skipped_through_;
}

void NanSearch::harm_unless_skipped(const Taint& taint, std::string what, const Call& at) {
  if (!may_come_from_scaling(*taint->origin)) return harm(taint, std::move(what), at);
  if (!was_skipped(*taint->origin) && undecided_.size() < kMaxUndecided) {
    undecided_.push_back({taint, std::move(what), at});
  }
}

void NanSearch::finish() {
  for (Harm& finding : std::exchange(undecided_, {})) {
    if (!was_skipped(*finding.trail->origin))
      harm(finding.trail, std::move(finding.harm), finding.at);
  }
}

void NanSearch::harm(const Taint& taint, std::string what, const Call& at) {
  if (std::exchange(origin_sites_[key_of(*taint->origin)].harmful, true)) return;
  // Once a run has blown up everything in it overflows, and a bad loss has bad gradients.
  const Origin& origin = *taint->origin;
  const bool follows =
      !findings_.empty() &&
      (origin.overflow || (origin.call.where.phase == Phase::Backward &&
                           origin.call.where.step == findings_.back().at.where.step));
  if (!follows && findings_.size() < kMaxFindings)
    findings_.push_back({taint, std::move(what), at});
}

std::vector<const NanSearch::OriginSite*> NanSearch::harmless() const {
  std::vector<const OriginSite*> places;
  for (const auto& [key, place] : origin_sites_) {
    if (!place.harmful) places.push_back(&place);
  }
  std::ranges::sort(places, {}, [](const OriginSite* place) { return place->first.serial; });
  return places;
}

}  // namespace simple_trace::analysis
