#include "rules/nan/pending_harms.h"

#include <algorithm>
#include <utility>

namespace simple_trace::rules::nan {
namespace {

constexpr size_t kMostPending = 1000;

const Origin& origin_of(const PendingHarm& pending) {
  return *pending.harm.path->origin;
}

// To test a value and then to train on it or choose by it all the same is no other path.
bool was_tested(const PendingHarm& pending) {
  const bool is_used = pending.harm.is_certain() && !pending.harm.is_read;
  return is_used ? pending.tested_through != 0 : origin_of(pending).was_tested;
}

bool was_dropped(const PendingHarm& pending) {
  return pending.may_be_dropped && !pending.harm.reaches_loss &&
         (origin_of(pending).was_dropped || (pending.returned && pending.returned->was_dropped));
}

bool is_only_differentiated(const Harm& harm) {
  return harm.reaches_loss && harm.at.where.label.text() == kGradLabel;
}

// Each later loss of a trajectory or of an accumulated batch stands or falls with the first.
bool are_alike(const Harm& a, const Harm& b) {
  return a.what == b.what && a.doubt == b.doubt &&
         (a.reaches_loss ? a.at.where.site == b.at.where.site
                         : key_of(*a.path->origin) == key_of(*b.path->origin));
}

}  // namespace

void PendingHarms::add(PendingHarm pending) {
  const auto is_alike = [&](const PendingHarm& other) {
    return are_alike(other.harm, pending.harm) && other.is_trial == pending.is_trial;
  };
  // One that has been explained makes room for the next, which may not be.
  for (PendingHarm& explained : take([&](const PendingHarm& other) {
         return is_alike(other) && &origin_of(other) != &origin_of(pending) &&
                (was_tested(other) || was_dropped(other) || scaler_.has_skipped(origin_of(other)));
       }))
    decide(std::move(explained));
  if (const auto alike = std::ranges::find_if(pending_, is_alike); alike != pending_.end()) {
    // The program has gone on with the very values that it has tested.
    if (alike->harm.reaches_loss && std::exchange(alike->tested_through, 0) != 0)
      return confirm(origin_of(*alike));
    alike->may_be_dropped &= pending.may_be_dropped;
    return;
  }
  const bool waits = pending.waits || pending.is_trial || may_come_from_scaling(origin_of(pending));
  if (waits && pending_.size() < kMostPending) return pending_.push_back(std::move(pending));
  decide(std::move(pending));
}

void PendingHarms::note_test(uint64_t tested, uint64_t newest) {
  // What is tested may be a consequence of the loss, such as its gradient.
  for (PendingHarm& pending : pending_) {
    const uint64_t own = origin_of(pending).serial;
    if (tested == own || (tested > own && pending.harm.reaches_loss))
      pending.tested_through = newest;
  }
}

void PendingHarms::note_comparison(uint64_t compared) {
  for (PendingHarm& pending : pending_) {
    if (is_only_differentiated(pending.harm) && compared >= origin_of(pending).serial)
      pending.tested_through = compared;
  }
}

void PendingHarms::note_return(const std::shared_ptr<const Origin>& origin) {
  for (PendingHarm& pending : pending_) {
    const Call& read = pending.harm.at;
    if (read.op->has(Fact::EndsConversion) &&
        read.where.site->file == origin->call.where.site->file && !was_dropped(pending))
      pending.returned = origin;
  }
}

void PendingHarms::note_other_path() {
  for (PendingHarm& pending : pending_) pending.awaits_update = false;
}

// Python can test a number in ways that show only in what the program then leaves undone.
void PendingHarms::note_backward(const Site* loss_reader) {
  note_other_path();
  for (const PendingHarm& pending : pending_) {
    const Origin& origin = origin_of(pending);
    origin.was_tested |= pending.harm.is_read && pending.harm.at.where.site == loss_reader &&
                         !origin.has_reached_loss;
  }
}

void PendingHarms::note_update() {
  for (PendingHarm& pending : pending_) {
    // If that gradient has not been thrown away, it now does harm of its own.
    const Origin& origin = origin_of(pending);
    origin.was_tested |= pending.harm.is_read && origin.was_in_gradient;
    if (pending.harm.reaches_loss && pending.awaits_update && !is_only_differentiated(pending.harm))
      pending.tested_through = 0;
  }
}

void PendingHarms::drop_newer_than(uint64_t serial) {
  std::erase_if(pending_, [&](const PendingHarm& one) { return origin_of(one).serial > serial; });
}

void PendingHarms::note_retry() {
  const auto loss = std::ranges::find_if(
      pending_, [](const PendingHarm& pending) { return pending.harm.reaches_loss; });
  if (loss == pending_.end()) return;
  Harm harm = loss->harm;
  harm.doubt = Doubt::Trial;
  drop_newer_than(harm.path->origin->serial - 1);
  report_(std::move(harm));
}

bool PendingHarms::has_loss() const {
  return std::ranges::any_of(
      pending_, [](const PendingHarm& one) { return one.harm.reaches_loss && !was_tested(one); });
}

void PendingHarms::confirm(const Origin& origin) {
  if (pending_.empty()) return;
  for (PendingHarm& cause : take([&](const PendingHarm& pending) {
         const Origin& own = origin_of(pending);
         if (!pending.harm.is_read && !pending.harm.reaches_loss) return false;
         if (!pending.harm.is_certain() || may_come_from_scaling(own)) return false;
         const bool came_after_test =
             pending.tested_through != 0 && origin.serial > pending.tested_through;
         return &own == &origin ||
                (pending.harm.reaches_loss && own.serial < origin.serial && !came_after_test);
       }))
    report_(std::move(cause.harm));
}

void PendingHarms::decide_overdue(const Call& call) {
  for (PendingHarm& overdue : take([&](PendingHarm& pending) {
         if (!model::is_backward(call) && !may_come_from_scaling(origin_of(pending)))
           --pending.calls_left;
         pending.has_met_optimizer |=
             call.where.phase == Phase::Optimizer || call.op->has(Fact::UpdatesLossScale);
         // Each move of a sampler is a step by hand, and it tests only where they have led.
         const bool ends_with_step = !pending.harm.reaches_loss || pending.has_met_optimizer;
         return pending.calls_left == 0 ||
                (ends_with_step &&
                 pending.harm.at.where.seen_from(call.where).step != call.where.step);
       }))
    decide(std::move(overdue));
}

void PendingHarms::decide_all(bool has_failed) {
  for (PendingHarm& pending : take([](const PendingHarm& /*any*/) { return true; }))
    decide(std::move(pending), has_failed);
}

void PendingHarms::decide(PendingHarm pending, bool has_failed) {
  Harm& harm = pending.harm;
  if (scaler_.has_skipped(origin_of(pending)) || (pending.is_trial && !has_failed)) return;
  const bool is_tested = was_tested(pending) && !has_failed;
  if (is_tested || was_dropped(pending)) {
    if (!harm.is_certain() || is_only_differentiated(harm)) return;
    harm.doubt = is_tested ? Doubt::Tested : Doubt::Dropped;
  }
  report_(std::move(harm));
}

std::vector<PendingHarm> PendingHarms::take(const std::function<bool(PendingHarm&)>& test) {
  std::vector<PendingHarm> taken;
  for (PendingHarm& pending : pending_) {
    if (test(pending)) taken.push_back(std::exchange(pending, {}));
  }
  std::erase_if(pending_, [](const PendingHarm& pending) { return !pending.harm.path; });
  std::ranges::stable_partition(taken,
                                [](const PendingHarm& one) { return one.harm.is_certain(); });
  return taken;
}

}  // namespace simple_trace::rules::nan
