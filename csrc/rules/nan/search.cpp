#include "rules/nan/search.h"

#include <algorithm>
#include <utility>

#include "model/operands.h"

namespace simple_trace::rules::nan {
namespace {

constexpr int kMostSkipsInARow = 16;
constexpr size_t kMaxSentKept = 1000;
constexpr size_t kMaxWorkerOutputs = 1000;
constexpr size_t kMaxUndecided = 16;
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

Taint without_metrics(const Taint& taint) {
  if (!taint || !may_be_metric(*taint)) return taint;
  const auto other = std::ranges::find_if(
      taint->shares, [](const Share& share) { return !may_be_metric(*share.taint); });
  return other != taint->shares.end() ? other->taint : nullptr;
}

// The search follows the touched elements of a large tensor as it would a view of them.
// Their summary stays marked as partial, so that no report gives it as that of the whole tensor.
const Call& with_touched_parts(const Call& call, Call& copy) {
  const auto leads_with_one = [](const Values& values) {
    return !values.empty() && values[0].kind == Value::Kind::Tensor &&
           values[0].tensor.stats.touched;
  };
  if (!leads_with_one(call.arguments) && !leads_with_one(call.results)) [[likely]]
    return call;  // NOLINT(bugprone-return-const-ref-from-parameter): never a temporary
  copy = call;
  for (Values* values : {&copy.arguments, &copy.results}) {
    if (!leads_with_one(*values)) continue;
    TensorInfo& tensor = (*values)[0].tensor;
    tensor.stats.summary = std::exchange(tensor.stats.touched, {});
    tensor.fills_storage = false;
  }
  return copy;
}

// Whether a smaller loss scale might have avoided it.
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

}  // namespace

NanSearch::NanSearch(model::Run& run, const Setup& setup)
    : run_(run),
      setup_(setup),
      is_worker_(setup.is_live ? process::is_helper() : run.process.exit.is_helper),
      unused_results_(run.storages),
      tracker_(run,
               {.on_origin = [this](const auto& origin) { note_origin(origin); },
                .was_reported = [this](const Origin& origin) { return was_reported(origin); }}) {}

NanSearch::SiteKey NanSearch::key_of(const Origin& origin) {
  const Where& where = origin.call.where;
  return {origin.call.op->name.id(), where.site->file.id(), where.site->line,
          where.phase == Phase::Recompute ? Phase::Forward : where.phase};
}

void NanSearch::note_origin(const std::shared_ptr<Origin>& made) {
  Origin& origin = *made;
  if (setup_.reports_every_nan && origin.kind != Origin::Kind::Deliberate &&
      !origin.is_past_last_offset)
    new_origins_.push_back(std::make_shared<TaintPath>(TaintPath{made}));
  newest_origin_ = origin.serial;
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
  reports_again_after_ = even_for_old_values ? 0 : newest_origin_;
  if (!even_for_old_values) return;
  diverged_at_ = 0;
  for (auto& [key, site] : origin_sites_)
    std::tie(site.reported_at, site.is_hinted) = std::pair(0, false);
}

void NanSearch::begin(const Call& given, model::Owner owner) {
  if (owner != model::Owner::Program) return;
  const Call& call = with_touched_parts(given, copy_with_parts_);
  tracker_.next_call();
  if (call.depth == 0 && !undecided_.empty() && undecided_.front().at.where.step != call.where.step)
    end_step();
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
  const Call& call = with_touched_parts(given, copy_with_parts_);
  tracker_.next_call();
  const TaintTracker::Context context = context_of(call);
  judge_reading(context);
  unused_results_.note_inputs(call, tracker_);
  // share_memory_() copies a storage as bytes, and a DataLoader stacks a batch straight into it.
  if (is_worker_ && is_copy_of_bytes(call)) note_worker_output(call, call.arguments[1].tensor);
  const std::vector<size_t> turned_nan = weights_turning_nan(call);
  tracker_.propagate(context);
  if (const TensorInfo* batch =
          is_worker_ && call.op->has(Fact::Joins) ? first_tensor(call.results) : nullptr)
    note_worker_output(call, *batch);
  judge_writing(call, turned_nan);
  if (call.op->has(Fact::ReplacesData)) judge_new_data(call);
  follow_scaler(call);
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
    const Origin& origin = *hint.path->origin;
    if (origin.was_examined || was_skipped(origin)) continue;
    const bool trains =
        hint.at.where.counting == Counting::Updates || may_come_from_scaling(origin);
    if (trains) {
      note_hint(std::move(hint));
    } else if (claim_hint(origin)) {
      note_harm(std::move(hint));  // a server's step may never end
    }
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
  if (!root || std::ranges::count(pass.roots, CallId::of(root->at)) == 0) return;
  root->at.where = root->at.where.seen_from(pass.where);
  harm_unless_skipped(*std::move(root));
}

void NanSearch::judge_reading(const TaintTracker::Context& context) {
  const Call& call = context.call;
  if (call.raised && (call.op->is(Op::kView | Op::kDelegates) || !call.failed())) return;
  if (call.op->has(Fact::TestsFiniteness) && call.depth == 0) {
    const TensorInfo* tested = first_tensor(call.arguments);
    for (const Taint& taint :
         tested != nullptr ? tracker_.taints_of(*tested) : TaintTracker::Taints{}) {
      if (taint && taint->shares.empty()) taint->origin->was_examined = true;
    }
  }
  // A device error loses the statistics of every op from the failing one on, so the first such op
  // failed.
  const bool stops_device = !device_failed_ && !call.op->is(Op::kView | Op::kDelegates) &&
                            std::ranges::any_of(call.results, is_lost_to_device_error);
  device_failed_ |= stops_device;
  if (call.raised || stops_device) {
    for (const Value& argument : call.arguments) {
      if (argument.kind != Value::Kind::Tensor) continue;
      if (const Taint taint = unintended(tracker_.read(context, argument.tensor))) {
        return note_harm({taint,
                          call.raised
                              ? "goes into an op that raises: " + std::string(call.message())
                              : "goes into the op at which the device failed",
                          call});
      }
    }
    if (call.raised) return;
  }
  const TensorInfo* input = call.op->is(Op::kExamines) ? first_tensor(call.arguments) : nullptr;
  const bool is_read = model::hands_values_to_program(call);
  if (input == nullptr || (call.op->has(Fact::EndsConversion) && !is_read)) return;
  const TaintTracker::Taints taints = tracker_.read(context, *input);
  if (call.op->has(Fact::StartsBackward)) {
    const Taint taint = TaintTracker::best(taints);
    if (taint && call.depth == 0 && call.where.phase != Phase::Recompute)
      possible_root_ = {.path = taint,
                        .what = "reaches the loss that backward() starts from",
                        .at = call,
                        .reaches_loss = true};
  } else if (is_read) {
    const Taint taint = unintended(taints);
    if (!taint) return;
    // A metric may share its tensor with a real fault.
    TaintTracker::Taints others = taints;
    for (Taint& other : others) other = without_metrics(other);
    if (const Taint fault = unintended(others)) {
      harm_unless_skipped({fault, "is read by the program", call, /*is_read=*/true});
    } else {
      note_hint({taint, "is read by the program", call, /*is_read=*/true});
    }
  } else if (const Taint taint = unintended({taints[kNan]})) {
    harm_unless_skipped({taint, "decides an order or a choice", call});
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
    if (!is_statistic && !result.tensor.is_parameter() && !tracker_.is_trainable(result.tensor))
      continue;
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
      harm.certain = !call.op->has(Fact::FillsWithArgument, Fact::Overwrites);
    }
    if (!harm.path || (was_reported(*harm.path->origin) && diverged_at_ != 0)) continue;
    harm.at = call;
    harm.parameter = result.tensor.parameter;
    harm.certain ? note_harm(std::move(harm)) : note_hint(std::move(harm));
  }
}

void NanSearch::judge_new_data(const Call& call) {
  const Values& arguments = call.arguments;
  if (arguments.size() != 2 || !model::has_storage(arguments[0]) ||
      !model::has_storage(arguments[1]) || !arguments[0].tensor.is_parameter()) {
    return;
  }
  for (const Taint& taint : tracker_.taints_of(arguments[1].tensor)) {
    // A model may be moved or cast before its weights are loaded, whatever its memory holds then.
    if (taint && (taint->origin->kind == Origin::Kind::Computed || taint->passed_backward))
      note_harm({.path = taint,
                 .what = "reaches a parameter",
                 .at = call,
                 .parameter = arguments[0].tensor.parameter});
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
      std::erase_if(undecided_, [&](const Harm& harm) { return was_skipped(*harm.path->origin); });
      if (!overflow_in_step_ || taint->origin->serial < overflow_in_step_->origin->serial)
        overflow_in_step_ = taint;
    }
  } else if (call.op->has(Fact::UpdatesLossScale)) {
    const Taint taint = std::exchange(overflow_in_step_, {});
    skips_in_a_row_ = taint ? skips_in_a_row_ + 1 : 0;
    if (skips_in_a_row_ > kMostSkipsInARow) {
      note_harm(
          {taint,
           "has made the loss scaler skip " + std::to_string(skips_in_a_row_) + " steps in a row",
           call});
    }
  }
}

bool NanSearch::was_skipped(const Origin& origin) const {
  return may_come_from_scaling(origin) && origin.serial <= skipped_through_;
}

void NanSearch::harm_unless_skipped(Harm harm) {
  const Origin& origin = *harm.path->origin;
  if (!may_come_from_scaling(origin)) return note_harm(std::move(harm));
  if (was_skipped(origin)) return;
  // Those of one kind stand or fall together, so a few of each are enough.
  const auto is_alike = [&](const Harm& other) {
    return other.certain && other.is_read == harm.is_read &&
           other.reaches_loss == harm.reaches_loss;
  };
  if (std::cmp_less(std::ranges::count_if(undecided_, is_alike), kMaxUndecided))
    undecided_.push_back(std::move(harm));
}

bool NanSearch::claim_hint(const Origin& origin) {
  return !was_reported(origin) && !std::exchange(origin_sites_[key_of(origin)].is_hinted, true);
}

void NanSearch::note_hint(Harm hint) {
  if (std::cmp_greater_equal(std::ranges::count(undecided_, false, &Harm::certain), kMaxUndecided))
    return run_.coverage.skip("nan", "a step has more hints than are reported");
  if (!claim_hint(*hint.path->origin)) return;
  hint.certain = false;
  undecided_.push_back(std::move(hint));
}

void NanSearch::finish() {
  end_step();
  unused_results_.end_all();
  hint_at_unused_results();
  end_step();
  if (tracker_.has_forgotten_taints())
    run_.coverage.lose(table_was_full(TaintTracker::kMostTainted, "tensors with NaN or Inf"));
  if (unused_results_.was_full)
    run_.coverage.lose(table_was_full(UnusedResults::kMost, "unused results with NaN"));
}

void NanSearch::end_step() {
  for (Harm& harm : std::exchange(undecided_, {})) {
    if (!was_skipped(*harm.path->origin)) note_harm(std::move(harm));
  }
}

void NanSearch::note_harm(Harm harm) {
  const Origin& origin = *harm.path->origin;
  if (origin.is_ignored) return;
  // Leave out mere consequences: once a run has diverged everything in it overflows, and a bad loss
  // gives bad gradients.
  const Where& where = origin.call.where;
  const bool follows =
      stands_for(diverged_at_, origin) && !(harm.reaches_loss && has_diverged_only_in_print_) &&
      (origin.overflow || (where.phase == Phase::Backward && where.step == diverged_in_step_));
  bool is_news = !was_reported(origin) && !follows;
  if (harm.certain) {
    OriginSite& site = origin_sites_[key_of(origin)];
    if (!was_reported(origin)) {
      std::tie(site.reported_at, site.was_only_read, site.has_finding) =
          std::tuple(newest_origin_, harm.is_read, is_news);
    } else if (harm.reaches_loss && std::exchange(site.was_only_read, false)) {
      std::tie(is_news, harm.is_repeat) = std::pair(!follows, site.has_finding);
    }
  }
  // A value that was only read, or only made, has spoilt nothing, unless it shows that the run was
  // diverging.
  const bool spoils = (!harm.is_read && !harm.what.empty()) || origin.overflow;
  if (harm.certain && spoils && (is_news || diverged_at_ == 0)) {
    std::tie(diverged_at_, diverged_in_step_, has_diverged_only_in_print_) =
        std::tuple(newest_origin_, harm.at.where.step, harm.is_read);
  }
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
