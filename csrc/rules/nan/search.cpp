#include "rules/nan/search.h"

#include <algorithm>
#include <utility>

#include "model/operands.h"
#include "rules/nan/followed_call.h"

namespace simple_trace::rules::nan {
namespace {

constexpr size_t kMaxSentKept = 1000;
constexpr size_t kMaxWorkerOutputs = 1000;
constexpr size_t kMaxOriginSites = 1000;
constexpr size_t kMaxHarms = 1000;

bool is_copy_of_bytes(const Call& call) {
  return call.op->has(Fact::CopiesInto) && call.arguments.size() > 1 &&
         model::has_storage(call.arguments[1]) && call.arguments[1].tensor.dtype.text() == "uint8";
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
                         }}),
      finder_(run, tracker_, setup.raises,
              {.on_harm = [this](Harm harm) { note_harm(std::move(harm)); },
               .was_reported = [this](const Origin& origin) { return was_reported(origin); },
               .has_diverged = [this] { return diverged_at_ != 0; }}) {}

void NanSearch::note_origin(const std::shared_ptr<Origin>& made) {
  Origin& origin = *made;
  if (setup_.reports_every_nan && origin.kind != Origin::Kind::Deliberate &&
      !origin.is_past_last_offset)
    new_origins_.push_back(std::make_shared<TaintPath>(TaintPath{made}));
  if (origin.call.op->is(Op::kBringsData)) finder_.pending().note_return(made);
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
  if (call.depth == 0) finder_.pending().advance(call);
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
  finder_.judge_inputs(context);
  unused_results_.note_inputs(call, tracker_);
  // share_memory_() copies a storage as bytes, and a DataLoader stacks a batch straight into it.
  if (is_worker_ && is_copy_of_bytes(call)) note_worker_output(call, call.arguments[1].tensor);
  tracker_.propagate(context);
  if (const TensorInfo* batch =
          is_worker_ && call.op->has(Fact::Joins) ? model::tensor_in(call.results, 0) : nullptr)
    note_worker_output(call, *batch);
  finder_.judge_results(call);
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
    finder_.pending().add({.harm = std::move(hint), .waits = trains, .may_be_dropped = false});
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

bool NanSearch::claim_hint(const Origin& origin) {
  return !was_reported(origin) && !std::exchange(origin_sites_[key_of(origin)].is_hinted, true);
}

void NanSearch::finish() {
  unused_results_.end_all();
  hint_at_unused_results();
  finder_.finish();
  if (tracker_.has_forgotten_taints())
    run_.coverage.lose(table_was_full(TaintTracker::kMostTainted, "tensors with NaN or Inf"));
  if (unused_results_.was_full)
    run_.coverage.lose(table_was_full(UnusedResults::kMost, "unused results with NaN"));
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
