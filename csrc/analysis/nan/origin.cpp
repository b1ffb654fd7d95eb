#include "analysis/nan/origin.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

namespace simple_trace::analysis {

Taint better(const Taint& a, const Taint& b) {
  const auto rank = [](const Taint& taint) {
    const Origin& origin = *taint->origin;
    return std::tuple(origin.kind == Origin::Kind::Deliberate,
                      origin.kind == Origin::Kind::Uninitialised, origin.serial);
  };
  return !a || (b && rank(b) < rank(a)) ? b : a;
}

Taint extended(const Taint& taint, const Call& call, bool changes_kind) {
  const Where& last = taint->hops.empty() ? taint->origin->call.where : taint->hops.back().where;
  const bool moves = last.site != call.where.site || last.phase != call.where.phase;
  if (!moves && (taint->changed_kind || !changes_kind)) return taint;
  Trail trail = *taint;
  trail.changed_kind |= changes_kind;
  if (moves) trail.hops.push_back({call.op, call.where});
  if (trail.hops.size() > Trail::kMaxHops) {
    trail.hops.erase(trail.hops.begin() + Trail::kFirstHops);
    ++trail.hops_left_out;
  }
  return std::make_shared<Trail>(std::move(trail));
}

namespace {

constexpr double kNotableGrowth = 4;
constexpr size_t kMaxHistories = 100'000;

uint64_t site_key_of(const Call& call) {
  return (uint64_t{call.where.site->id} << 32) | (call.op->id << 3) |
         static_cast<uint64_t>(call.where.phase);
}

}  // namespace

void NormHistory::add(const Call& call, double norm) {
  if (std::isnan(norm)) return;
  if (by_site_.size() >= kMaxHistories && !by_site_.contains(site_key_of(call))) return;
  Recent& recent = by_site_[site_key_of(call)];
  StepNorm& newest = recent.norms[(recent.count + kSteps - 1) % kSteps];
  if (recent.count > 0 && newest.step == call.where.step) {
    newest.norm = std::max(newest.norm, norm);
  } else {
    recent.norms[recent.count++ % kSteps] = {call.where.step, norm};
  }
}

std::vector<StepNorm> NormHistory::growth_before(const Call& call) const {
  const auto found = by_site_.find(site_key_of(call));
  if (found == by_site_.end()) return {};
  const Recent& recent = found->second;
  std::vector<StepNorm> steps;
  for (size_t i = recent.count - std::min(recent.count, kSteps); i < recent.count; ++i) {
    if (recent.norms[i % kSteps].step < call.where.step) steps.push_back(recent.norms[i % kSteps]);
  }
  const bool grew = steps.size() > 2 && steps.back().norm > kNotableGrowth * steps.front().norm;
  return grew ? steps : std::vector<StepNorm>();
}

}  // namespace simple_trace::analysis
