#include "rules/nan/harm_finder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "model/operands.h"

namespace simple_trace::rules::nan {
namespace {

const TensorInfo* first_tensor(const Values& values) {
  const auto found = std::ranges::find(values, Value::Kind::Tensor, &Value::kind);
  return found != values.end() ? &found->tensor : nullptr;
}

bool is_non_finite_write(const Value& result) {
  const TensorInfo& tensor = result.tensor;
  return result.kind == Value::Kind::Tensor && tensor.written && tensor.stats.summary &&
         !tensor.stats.summary->all_finite();
}

bool is_running_statistic(const Value& result) {
  return result.name.text().starts_with("running_");
}

bool is_lost_to_device_error(const Value& value) {
  return value.kind == Value::Kind::Tensor && value.tensor.stats.gap == stats::Gap::DeviceError;
}

bool has_finite_values(const std::optional<stats::Summary>& summary) {
  return summary && !std::isnan(summary->min);
}

// What the values' path alone says, if the program reads them in this call.
Doubt doubt_about_reading(const TaintPath& path, const Call& call) {
  const Origin& origin = *path.origin;
  if (may_be_metric(path)) return Doubt::UndefinedMetric;
  if (path.passed_arithmetic) return Doubt::None;
  if (origin.kind == Origin::Kind::Input && origin.call.op->is(Op::kBringsData))
    return Doubt::OwnData;
  const bool is_unwritten = origin.kind == Origin::Kind::Uninitialised &&
                            origin.call.op->is(Op::kAllocation) &&
                            call.op->has(Fact::EndsConversion);
  return is_unwritten ? Doubt::Unwritten : Doubt::None;
}

// Values that the program expects may share a tensor with a real fault.
Taint least_expected(const TaintTracker::Taints& taints, const Call& call) {
  Taint unexpected;
  for (const Taint& taint : taints) {
    Taint first;
    for_each_share(taint, [&](const Taint& share) {
      if (!first && unintended({share}) && !share->origin->was_tested &&
          doubt_about_reading(*share, call) == Doubt::None)
        first = share->origin == taint->origin ? taint : share;
    });
    unexpected = better(unexpected, first);
  }
  return unexpected ? unexpected : unintended(taints);
}

}  // namespace

Taint unintended(TaintTracker::Taints taints) {
  for (Taint& taint : taints) {
    if (taint && taint->origin->kind == Origin::Kind::Deliberate && !taint->changed_kind)
      taint = nullptr;
  }
  return TaintTracker::best(taints);
}

void HarmFinder::judge_inputs(const TaintTracker::Context& context) {
  const Call& call = context.call;
  judge_failure(context);
  if (!call.raised) {
    if (call.op->is(Op::kExamines) && !call.arguments.empty())
      tracker_.read(context, call.arguments[0].tensor);
    responses_.add(call, tracker_);
    line_searches_.add(call);
    if (call.op->is(Op::kExamines)) judge_reading(call);
  }
  turned_nan_ = weights_turning_nan(call);
}

void HarmFinder::judge_results(const Call& call) {
  if (tracker_.has_unintended_origin()) judge_threshold(call);
  judge_writing(call);
  if (call.op->has(Fact::ReplacesData)) judge_new_data(call);
  if (call.op->has(Fact::ChecksScaledGradients, Fact::UpdatesLossScale)) {
    if (auto harm = scaler_.add(call, tracker_)) note_plain_harm(*std::move(harm));
  }
}

void HarmFinder::finish() {
  pending_.decide_all(run_.has_failed());
  if (const auto& hint = scaler_.still_skipping()) listener_.on_harm(*hint);
}

void HarmFinder::begin_backward(const model::BackwardPass& pass) {
  std::optional<Harm> root = std::exchange(possible_root_, {});
  if (root && std::ranges::count(pass.roots, CallId::of(root->at)) == 0) root.reset();
  if (root) root->path->origin->has_reached_loss = true;
  responses_.backward_began();
  line_searches_.backward_began(/*has_finite_loss=*/!root);
  if (!root) return;
  root->at.where = root->at.where.seen_from(pass.where);
  const bool waits = !raises_ || responses_.tests_after_backward() || line_searches_.is_likely() ||
                     root->at.where.label.text() == kGradLabel;
  pending_.add({.harm = *std::move(root), .waits = waits, .is_trial = run_.is_in_trial()});
}

void HarmFinder::judge_failure(const TaintTracker::Context& context) {
  const Call& call = context.call;
  if (call.op->is(Op::kView | Op::kDelegates)) return;
  // A device error loses the statistics of every op from the failing one on, so the first such op
  // failed.
  const bool stops_device =
      !device_failed_ && std::ranges::any_of(call.results, is_lost_to_device_error);
  device_failed_ |= stops_device;
  if (!call.failed() && !stops_device) return;
  for (const Value& argument : call.arguments) {
    if (argument.kind != Value::Kind::Tensor) continue;
    if (const Taint taint = unintended(tracker_.read(context, argument.tensor))) {
      return note_plain_harm({taint,
                              call.raised
                                  ? "goes into an op that raises: " + std::string(call.message())
                                  : "goes into the op at which the device failed",
                              call});
    }
  }
}

void HarmFinder::judge_reading(const Call& call) {
  const TensorInfo* input = first_tensor(call.arguments);
  const bool is_read = model::hands_values_to_program(call);
  if (input == nullptr || (call.op->has(Fact::EndsConversion) && !is_read)) return;
  // Of a part of a DTensor, only the nested op shows whether it has such values.
  if (!input->form.empty() && !input->fills_storage && !input->stats.summary) return;
  const TaintTracker::Taints taints = tracker_.taints_of(*input);
  if (call.op->has(Fact::StartsBackward)) {
    const Taint taint = TaintTracker::best(taints);
    if (taint && call.depth == 0 && call.where.phase != Phase::Recompute)
      possible_root_ = {.path = taint,
                        .what = call.where.label.text() == kGradLabel
                                    ? "reaches the value that autograd.grad() differentiates"
                                    : "reaches the loss that backward() starts from",
                        .at = call,
                        .reaches_loss = true};
    return;
  }
  const Taint taint = is_read ? least_expected(taints, call) : unintended({taints[kNan]});
  if (!taint) return;
  const Doubt doubt = is_read ? doubt_about_reading(*taint, call) : Doubt::None;
  // numpy() is how a program fills new memory from a file.
  if (doubt == Doubt::Unwritten && tracker_.is_untouched(*input)) return;
  const Origin& origin = *taint->origin;
  const bool is_partial = has_finite_values(input->stats.summary) ||
                          has_finite_values(tracker_.summary_of_storage(*input));
  const bool may_be_dropped = origin.kind != Origin::Kind::Deliberate &&
                              (is_partial || (origin.is_exact && !taint->changed_kind));
  const bool waits = doubt != Doubt::None || responses_.may_test_after(call) ||
                     (raises_ ? (is_partial && origin.is_exact) || line_searches_.is_likely()
                              : may_be_dropped || input->in_graph || line_searches_.is_possible());
  pending_.add({.harm = {taint, is_read ? "is read by the program" : "decides an order or a choice",
                         call, is_read, doubt},
                .waits = waits,
                .is_trial = run_.is_in_trial(),
                .may_be_dropped = may_be_dropped});
}

void HarmFinder::judge_threshold(const Call& call) {
  const TensorInfo* result = model::tensor_in(call.results, 0);
  if (result == nullptr || model::is_backward(call) || call.op->has(Fact::IgnoresValues) ||
      call.op->is(Op::kView | Op::kDelegates | Op::kAllocation | Op::kExamines | Op::kCollective) ||
      model::is_floating_point(*result) || call.where.label.text() == kPrintingLabel)
    return;
  for (const Value& argument : call.arguments) {
    const TensorInfo& input = argument.tensor;
    if (!model::is_input_with_storage(call, argument) || !model::is_floating_point(input)) continue;
    // An input is not read again for a finite result, so a view may not have the storage's values.
    const auto whole = tracker_.summary_of_storage(input);
    if (!input.fills_storage && !input.stats.summary && !(whole && std::isnan(whole->min)))
      continue;
    const Taint taint = unintended({tracker_.taints_of(input)[kNan]});
    if (!taint || taint->origin->was_tested || taint->origin->has_reached_loss ||
        taint->origin->kind == Origin::Kind::Uninitialised)
      continue;
    return pending_.add({.harm = {.path = taint,
                                  .what = call.op->has(Fact::Copies)
                                              ? fmt::format("is cast to {}", result->dtype.text())
                                              : "decides a comparison or a count",
                                  .at = call,
                                  .doubt = Doubt::Threshold},
                         .is_trial = run_.is_in_trial()});
  }
}

bool HarmFinder::is_weight(const Value& result) const {
  return is_running_statistic(result) || result.tensor.is_parameter() ||
         tracker_.is_trainable(result.tensor);
}

std::vector<size_t> HarmFinder::weights_turning_nan(const Call& call) const {
  std::vector<size_t> positions;
  for (size_t position = 0; position < call.results.size(); ++position) {
    const Value& result = call.results[position];
    if (is_non_finite_write(result) && result.tensor.stats.summary->nan > 0 && is_weight(result) &&
        !tracker_.taints_of(result.tensor)[kNan]) {
      positions.push_back(position);
    }
  }
  return positions;
}

void HarmFinder::judge_writing(const Call& call) {
  if (call.op->is(Op::kView | Op::kAllocation | Op::kCollective | Op::kDelegates)) return;
  for (size_t position = 0; position < call.results.size(); ++position) {
    const Value& result = call.results[position];
    if (!is_non_finite_write(result)) continue;
    if (!is_weight(result)) {
      if (call.where.phase == Phase::Optimizer) judge_optimizer_state(call, result.tensor);
      continue;
    }
    const TaintTracker::Taints taints = tracker_.taints_of(result.tensor);
    Harm harm{unintended(taints),
              is_running_statistic(result)
                  ? "reaches a norm layer's " + std::string(result.name.text())
                  : "reaches a parameter",
              call.head()};
    // Even values that were put in on purpose were not meant to be trained on.
    for (const Taint& taint : taints) {
      if (!harm.path && taint && taint->passed_backward) harm.path = taint;
    }
    if (!harm.path && taints[kNan] && std::ranges::binary_search(turned_nan_, position)) {
      harm.path = taints[kNan];
      if (call.op->has(Fact::FillsWithArgument, Fact::Overwrites)) harm.doubt = Doubt::Placeholder;
    }
    if (!harm.path || (listener_.was_reported(*harm.path->origin) && listener_.has_diverged()))
      continue;
    harm.at = call;
    harm.parameter = result.tensor.parameter;
    note_new_weights(std::move(harm), taints[kNan] != nullptr);
  }
}

void HarmFinder::note_new_weights(Harm harm, bool has_nan) {
  const Origin& origin = *harm.path->origin;
  const bool is_trained = harm.path->passed_backward || origin.call.where.phase != Phase::Forward;
  // A model may be copied, moved or cast before its weights are loaded.
  const bool sets = harm.at.op->has(Fact::CopiesInto, Fact::ReplacesData);
  if (!is_trained && sets && origin.kind == Origin::Kind::Uninitialised) return;
  // It may be a sampler's position, which stands or falls with the energy.
  if (harm.parameter.empty() && harm.at.where.phase != Phase::Optimizer && pending_.has_loss())
    return;
  const bool may_be_meant = sets || harm.at.op->has(Fact::Logarithm) || origin.was_dropped;
  if (!is_trained && !has_nan && origin.is_exact && may_be_meant) harm.doubt = Doubt::Limit;
  harm.is_certain() ? note_plain_harm(std::move(harm)) : pending_.add({std::move(harm)});
}

// An Inf in a moving average stays for good, and may stop a parameter without spoiling it.
void HarmFinder::judge_optimizer_state(const Call& call, const TensorInfo& result) {
  const Taint taint = unintended(tracker_.taints_of(result));
  if (!taint || result.role.text() == kGradientRole) return;
  const Origin& origin = *taint->origin;
  // The state of a tensor outside any module has no name, but it alone outlasts the step.
  const bool is_named = !result.role.empty();
  if (!is_named && !(origin.overflow && origin.call.where.step < call.where.step)) return;
  pending_.confirm(origin);
  if (listener_.was_reported(origin)) return;
  const bool is_limit = origin.is_exact && origin.call.where.phase == Phase::Optimizer;
  pending_.add({.harm = {.path = taint,
                         .what = fmt::format("reaches the optimizer's state{}{}",
                                             is_named ? " " : "", result.role.text()),
                         .at = call,
                         .doubt = is_limit ? Doubt::Limit : Doubt::None,
                         .parameter = result.parameter},
                .may_be_dropped = is_limit});
}

void HarmFinder::judge_new_data(const Call& call) {
  const Values& arguments = call.arguments;
  if (arguments.size() != 2 || !model::has_storage(arguments[0]) ||
      !model::has_storage(arguments[1]) || !arguments[0].tensor.is_parameter()) {
    return;
  }
  const TaintTracker::Taints taints = tracker_.taints_of(arguments[1].tensor);
  for (const Taint& taint : taints) {
    // Weights from before the trace may not have been loaded yet.
    if (taint && (taint->origin->kind == Origin::Kind::Computed || taint->passed_backward))
      note_new_weights({.path = taint,
                        .what = "reaches a parameter",
                        .at = call,
                        .parameter = arguments[0].tensor.parameter},
                       taints[kNan] != nullptr);
  }
}

void HarmFinder::note_plain_harm(Harm harm) {
  pending_.confirm(*harm.path->origin);
  listener_.on_harm(std::move(harm));
}

}  // namespace simple_trace::rules::nan
