#include "rules/nan/origin.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "model/operands.h"

namespace simple_trace::rules::nan {

SiteKey key_of(const Origin& origin) {
  const Where& where = origin.call.where;
  return {origin.call.op->name.id(), where.site->file.id(), where.site->line,
          where.phase == Phase::Recompute ? Phase::Forward : where.phase};
}

Taint better(const Taint& a, const Taint& b) {
  const auto rank = [](const Taint& taint) {
    const Origin& origin = *taint->origin;
    return std::tuple(origin.is_ignored, origin.kind == Origin::Kind::Deliberate,
                      origin.kind == Origin::Kind::Uninitialised, origin.serial);
  };
  return !a || (b && rank(b) < rank(a)) ? b : a;
}

bool may_be_metric(const TaintPath& path) {
  const Origin& origin = *path.origin;
  const Where& where = origin.call.where;
  const bool is_gathered = origin.kind == Origin::Kind::Received && where.phase == Phase::Forward &&
                           where.site->module.empty();
  return (origin.is_metric || is_gathered) && !path.met_parameter && !path.passed_backward;
}

Taint extended(const Taint& taint, const Call& call, bool changes_kind) {
  const Where& last = taint->hops.empty() ? taint->origin->call.where : taint->hops.back().where;
  const bool moves = last.site != call.where.site || last.phase != call.where.phase;
  // What goes into a model is data, and no metric.
  const bool meets_parameter = may_be_metric(*taint) && model::takes_parameter(call);
  const bool computes = !call.op->has(Fact::Copies, Fact::CopiesInto, Fact::Clones, Fact::Joins,
                                      Fact::Selects, Fact::Gathers, Fact::Collective);
  if (!moves && !meets_parameter && (!computes || taint->passed_arithmetic) &&
      (!changes_kind || (taint->changed_kind && taint->shares.empty())))
    return taint;
  TaintPath path = *taint;
  path.changed_kind |= changes_kind;
  path.passed_arithmetic |= computes;
  path.met_parameter |= meets_parameter;
  path.passed_backward |= call.where.phase == Phase::Backward;
  if (changes_kind) path.shares.clear();
  if (moves) path.hops.push_back({call.op, call.where});
  if (path.hops.size() > TaintPath::kMaxHops) {
    path.hops.erase(path.hops.begin() + TaintPath::kFirstHops);
    ++path.hops_left_out;
  }
  return std::make_shared<TaintPath>(std::move(path));
}

namespace {

constexpr double kNotableGrowth = 4;
constexpr size_t kMaxForwardOrigins = 1000;
constexpr size_t kMaxHistories = 100'000;

uint64_t site_key_of(const Call& call) {
  return (uint64_t{call.where.site->id} << 32) | (call.op->id << 3) |
         static_cast<uint64_t>(call.where.phase);
}

}  // namespace

ForwardOrigins::Key ForwardOrigins::key_for(const Call& call, Symbol module) {
  return {call.op->name.id(), call.where.site->file.id(), call.where.site->line, module.id()};
}

void ForwardOrigins::add(const Taint& taint) {
  if (by_line_.size() >= kMaxForwardOrigins) by_line_.clear();
  const Call& call = taint->origin->call;
  // A function that is recomputed on its own is in no module then.
  for (const Symbol module : {call.where.site->module, Symbol()})
    by_line_[key_for(call, module)] = taint;
}

Taint ForwardOrigins::repeated_by(const Call& recomputation) const {
  const auto found = by_line_.find(key_for(recomputation, recomputation.where.site->module));
  return found != by_line_.end() ? found->second : nullptr;
}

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

}  // namespace simple_trace::rules::nan
