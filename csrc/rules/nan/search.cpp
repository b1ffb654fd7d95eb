#include "rules/nan/search.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "model/operands.h"
#include "rules/nan/followed_call.h"

namespace simple_trace::rules::nan {
namespace {

constexpr size_t kMaxSentKept = 1000;
constexpr size_t kMaxWorkerOutputs = 1000;
constexpr size_t kMaxOriginSites = 1000;
constexpr size_t kMaxHarms = 1000;

const TensorInfo* first_tensor(const Values& values) {
  const auto found = std::ranges::find(values, Value::Kind::Tensor, &Value::kind);
  return found != values.end() ? &found->tensor : nullptr;
}

bool is_copy_of_bytes(const Call& call) {
  return call.op->has(Fact::CopiesInto) && call.arguments.size() > 1 &&
         model::has_storage(call.arguments[1]) && call.arguments[1].tensor.dtype.text() == "uint8";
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

// The program may read a mask or a placeholder, or keep one in a parameter, as long as no op has
// turned it into another kind of non-finite value.
Taint unintended(TaintTracker::Taints taints) {
  for (Taint& taint : taints) {
    if (taint && taint->origin->kind == Origin::Kind::Deliberate && !taint->changed_kind)
      taint = nullptr;
  }
  return TaintTracker::best(taints);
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

NanSearch::NanSearch(model::Run& run, const Setup& setup)
    : run_(run),
      setup_(setup),
      is_worker_(setup.is_live ? process::is_helper() : run.process.exit.is_helper),
      unused_results_(run.storages),
      tracker_(run, {.on_origin = [this](const auto& origin) { note_origin(origin); },
                     .did_harm =
                         [this](const Origin& origin) {
                           return origin.has_reached_loss || was_reported(origin);
                         }}) {}

void NanSearch::note_origin(const std::shared_ptr<Origin>& made) {
  Origin& origin = *made;
  if (setup_.reports_every_nan && origin.kind != Origin::Kind::Deliberate &&
      !origin.is_past_last_offset)
    new_origins_.push_back(std::make_shared<TaintPath>(TaintPath{made}));
  if (origin.call.op->is(Op::kBringsData)) pending_.note_return(made);
  origin.is_ignored = setup_.ignored->covers("nan", origin.call.where);
  if (on_origin && !origin.is_ignored) on_origin(made);
  // Past the limit, an origin is still reported if it does harm.
  if (origin_sites_.size() >= kMaxOriginSites && !origin_sites_.contains(key_of(origin))) return;
  OriginSite& site = origin_sites_[key_of(origin)];
  origin.times_before = site.times;
  if (site.times++ == 0) site.first = origin;
  origin.is_familiar =
      site.reported_at == 0 && site.first.call.where.step != origin.call.where.step;
}

bool NanSearch::stands_for(uint64_t serial, const Origin& origin) const {
  return serial != 0 && (serial > reports_again_after_ || origin.serial <= reports_again_after_);
}

bool NanSearch::was_reported(const Origin& origin) const {
  const auto site = origin_sites_.find(key_of(origin));
  return origin.is_ignored ||
         (site != origin_sites_.end() && stands_for(site->second.reported_at, origin));
}

void NanSearch::report_again(bool even_for_old_values) {
  reports_again_after_ = even_for_old_values ? 0 : tracker_.newest_origin();
  if (!even_for_old_values) return;
  diverged_at_ = 0;
  for (auto& [key, site] : origin_sites_)
    std::tie(site.reported_at, site.is_hinted) = std::pair(0, false);
}

void NanSearch::begin(const Call& given, model::Owner owner) {
  if (owner != model::Owner::Program) return;
  const Call& call = as_followed(given, followed_copy_);
  tracker_.next_call();
  if (call.depth == 0) pending_.advance(call);
  if (call.op->is(Op::kCollective) && call.op->is(Op::kTorchKernel)) {
    const CollectiveId collective = run_.next_collective(call.where.step);
    if (const Taint taint = tracker_.begin_collective(context_of(call))) sent_[collective] = taint;
    // Drop one from the middle. The earliest are needed, because a search across ranks ends there.
    if (sent_.size() > kMaxSentKept) sent_.erase(std::next(sent_.begin(), kMaxSentKept / 2));
  } else {
    tracker_.prepare(context_of(call));
  }
}

void NanSearch::end(const Call& given, model::Owner owner) {
  if (owner == model::Owner::Backend) tracker_.note_unfollowed_write(given.results);
  if (owner != model::Owner::Program) return;
  const Call& call = as_followed(given, followed_copy_);
  tracker_.next_call();
  const TaintTracker::Context context = context_of(call);
  judge_failure(context);
  if (!call.raised) {
    if (call.op->is(Op::kExamines) && !call.arguments.empty())
      tracker_.read(context, call.arguments[0].tensor);
    responses_.add(call, tracker_);
    if (call.op->is(Op::kExamines)) judge_reading(call);
  }
  unused_results_.note_inputs(call, tracker_);
  // share_memory_() copies a storage as bytes, and a DataLoader stacks a batch straight into it.
  if (is_worker_ && is_copy_of_bytes(call)) note_worker_output(call, call.arguments[1].tensor);
  const std::vector<size_t> turned_nan = weights_turning_nan(call);
  tracker_.propagate(context);
  if (const TensorInfo* batch =
          is_worker_ && call.op->has(Fact::Joins) ? first_tensor(call.results) : nullptr)
    note_worker_output(call, *batch);
  if (tracker_.has_unintended_origin()) judge_threshold(call);
  judge_writing(call, turned_nan);
  if (call.op->has(Fact::ReplacesData)) judge_new_data(call);
  if (call.op->has(Fact::ChecksScaledGradients, Fact::UpdatesLossScale)) {
    if (auto harm = scaler_.add(call, tracker_)) note_plain_harm(*std::move(harm));
  }
  report_new_origins(call);
  follow_unused_results(call);
}

void NanSearch::report_new_origins(const Call& call) {
  if (new_origins_.empty()) [[likely]]
    return;
  for (Taint& taint : std::exchange(new_origins_, {}))
    note_harm({.path = std::move(taint), .what = {}, .at = call.head()});
}

void NanSearch::follow_unused_results(const Call& call) {
  // A worker's results go to its parent.
  if (saw_nothing() || is_worker_) [[likely]]
    return;
  if (!call.op->is(Op::kView | Op::kDelegates | Op::kAllocation | Op::kCollective)) {
    for (const Value& result : call.results) {
      if (!model::has_storage(result)) continue;
      if (Taint nan = unintended({tracker_.taints_of(result.tensor)[kNan]}))
        unused_results_.note_result(call, result.tensor, std::move(nan));
      // A kernel's further results are mostly statistics for its backward pass.
      if (call.op->has(Fact::Aten) && !call.op->has(Fact::ByItem)) break;
    }
  }
  hint_at_unused_results();
}

void NanSearch::hint_at_unused_results() {
  for (Harm& hint : std::exchange(unused_results_.ended, {})) {
    // A server's step may never end.
    const bool trains = hint.at.where.counting == Counting::Updates;
    pending_.add({.harm = std::move(hint), .waits = trains, .may_be_dropped = false});
  }
}

void NanSearch::note_worker_output(const Call& call, const TensorInfo& tensor) {
  const auto summary = tracker_.summary_of_storage(tensor);
  if (!summary || summary->all_finite()) return;
  TensorInfo whole{.storage = tensor.storage, .fills_storage = true};
  const Taint taint = TaintTracker::best(tracker_.taints_of(whole));
  if (!taint) return;
  worker_outputs.push_back({*summary, call.time_ns, taint});
  // Drop one from the middle, since the first harm is the one that is reported.
  if (worker_outputs.size() > kMaxWorkerOutputs)
    worker_outputs.erase(worker_outputs.begin() + kMaxWorkerOutputs / 2);
}

void NanSearch::begin_backward(const model::BackwardPass& pass) {
  std::optional<Harm> root = std::exchange(possible_root_, {});
  if (root && std::ranges::count(pass.roots, CallId::of(root->at)) == 0) root.reset();
  if (root) root->path->origin->has_reached_loss = true;
  responses_.backward_began();
  if (!root) return;
  root->at.where = root->at.where.seen_from(pass.where);
  const bool waits = !setup_.raises || responses_.tests_after_backward() ||
                     root->at.where.label.text() == kGradLabel;
  pending_.add({.harm = *std::move(root), .waits = waits, .is_trial = run_.is_in_trial()});
}

void NanSearch::judge_failure(const TaintTracker::Context& context) {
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

void NanSearch::judge_reading(const Call& call) {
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
  const bool waits =
      doubt != Doubt::None || responses_.may_test_after(call) ||
      (setup_.raises ? is_partial && origin.is_exact : may_be_dropped || input->in_graph);
  pending_.add({.harm = {taint, is_read ? "is read by the program" : "decides an order or a choice",
                         call, is_read, doubt},
                .waits = waits,
                .is_trial = run_.is_in_trial(),
                .may_be_dropped = may_be_dropped});
}

void NanSearch::judge_threshold(const Call& call) {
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

std::vector<size_t> NanSearch::weights_turning_nan(const Call& call) const {
  std::vector<size_t> positions;
  for (size_t position = 0; position < call.results.size(); ++position) {
    const Value& result = call.results[position];
    if (is_non_finite_write(result) && result.tensor.stats.summary->nan > 0 &&
        (is_running_statistic(result) || result.tensor.is_parameter() ||
         tracker_.is_trainable(result.tensor)) &&
        !tracker_.taints_of(result.tensor)[kNan]) {
      positions.push_back(position);
    }
  }
  return positions;
}

void NanSearch::judge_writing(const Call& call, std::span<const size_t> turned_nan) {
  if (call.op->is(Op::kView | Op::kAllocation | Op::kCollective | Op::kDelegates)) return;
  for (size_t position = 0; position < call.results.size(); ++position) {
    const Value& result = call.results[position];
    if (!is_non_finite_write(result)) continue;
    const bool is_statistic = is_running_statistic(result);
    if (!is_statistic && !result.tensor.is_parameter() && !tracker_.is_trainable(result.tensor)) {
      if (call.where.phase == Phase::Optimizer) judge_optimizer_state(call, result.tensor);
      continue;
    }
    const TaintTracker::Taints taints = tracker_.taints_of(result.tensor);
    Harm harm{unintended(taints),
              is_statistic ? "reaches a norm layer's " + std::string(result.name.text())
                           : "reaches a parameter",
              call.head()};
    // Even values that were put in on purpose were not meant to be trained on.
    for (const Taint& taint : taints) {
      if (!harm.path && taint && taint->passed_backward) harm.path = taint;
    }
    if (!harm.path && taints[kNan] && std::ranges::binary_search(turned_nan, position)) {
      harm.path = taints[kNan];
      if (call.op->has(Fact::FillsWithArgument, Fact::Overwrites)) harm.doubt = Doubt::Placeholder;
    }
    if (!harm.path || (was_reported(*harm.path->origin) && diverged_at_ != 0)) continue;
    harm.at = call;
    harm.parameter = result.tensor.parameter;
    note_new_weights(std::move(harm), taints[kNan] != nullptr);
  }
}

void NanSearch::note_new_weights(Harm harm, bool has_nan) {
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
void NanSearch::judge_optimizer_state(const Call& call, const TensorInfo& result) {
  const Taint taint = unintended(tracker_.taints_of(result));
  if (!taint || result.role.text() == kGradientRole) return;
  const Origin& origin = *taint->origin;
  // The state of a tensor outside any module has no name, but it alone outlasts the step.
  const bool is_named = !result.role.empty();
  if (!is_named && !(origin.overflow && origin.call.where.step < call.where.step)) return;
  pending_.confirm(origin);
  if (was_reported(origin)) return;
  const bool is_limit = origin.is_exact && origin.call.where.phase == Phase::Optimizer;
  pending_.add({.harm = {.path = taint,
                         .what = fmt::format("reaches the optimizer's state{}{}",
                                             is_named ? " " : "", result.role.text()),
                         .at = call,
                         .doubt = is_limit ? Doubt::Limit : Doubt::None,
                         .parameter = result.parameter},
                .may_be_dropped = is_limit});
}

void NanSearch::judge_new_data(const Call& call) {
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

bool NanSearch::claim_hint(const Origin& origin) {
  return !was_reported(origin) && !std::exchange(origin_sites_[key_of(origin)].is_hinted, true);
}

void NanSearch::finish() {
  unused_results_.end_all();
  hint_at_unused_results();
  decide_pending();
  if (const auto& hint = scaler_.still_skipping()) note_harm(*hint);
  if (tracker_.has_forgotten_taints())
    run_.coverage.lose(table_was_full(TaintTracker::kMostTainted, "tensors with NaN or Inf"));
  if (unused_results_.was_full)
    run_.coverage.lose(table_was_full(UnusedResults::kMost, "unused results with NaN"));
}

void NanSearch::note_plain_harm(Harm harm) {
  pending_.confirm(*harm.path->origin);
  note_harm(std::move(harm));
}

void NanSearch::note_harm(Harm harm) {
  const Origin& origin = *harm.path->origin;
  if (origin.is_ignored || (!harm.is_certain() && !claim_hint(origin))) return;
  // Leave out mere consequences: once a run has diverged everything in it overflows, and a bad loss
  // gives bad gradients.
  const Where& where = origin.call.where;
  const bool follows =
      stands_for(diverged_at_, origin) &&
      (origin.overflow || (where.phase == Phase::Backward && where.step == diverged_in_step_));
  bool is_news = !was_reported(origin) && !follows;
  if (harm.is_certain()) {
    OriginSite& site = origin_sites_[key_of(origin)];
    if (!was_reported(origin)) {
      std::tie(site.reported_at, site.was_only_read, site.has_finding) =
          std::tuple(tracker_.newest_origin(), harm.is_read, is_news);
    } else if (harm.reaches_loss && std::exchange(site.was_only_read, false)) {
      std::tie(is_news, harm.is_repeat) = std::pair(!follows, site.has_finding);
    }
  }
  // A value that was only read has spoilt nothing.
  const bool spoils = harm.what.empty() ? origin.overflow : !harm.is_read;
  if (harm.is_certain() && spoils && (is_news || diverged_at_ == 0))
    std::tie(diverged_at_, diverged_in_step_) =
        std::pair(tracker_.newest_origin(), harm.at.where.step);
  if (!is_news) return;
  if (harms.size() < (harm.reaches_loss ? 2 * kMaxHarms : kMaxHarms)) {
    harms.push_back(std::move(harm));
  } else {
    run_.coverage.lose(table_was_full(kMaxHarms, "origins of NaN and Inf"));
  }
}

NanSearch::Outcome NanSearch::take_outcome() {
  Outcome outcome{std::move(harms), std::move(worker_outputs), std::move(sent_), {}};
  for (auto& [key, site] : origin_sites_) {
    if (site.times > 0 && site.reported_at == 0 && !site.is_hinted)
      outcome.harmless.push_back(std::move(site));
  }
  std::ranges::sort(outcome.harmless, {}, [](const OriginSite& site) { return site.first.serial; });
  return outcome;
}

}  // namespace simple_trace::rules::nan
