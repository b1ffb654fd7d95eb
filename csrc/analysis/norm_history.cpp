#include "analysis/norm_history.h"

#include <algorithm>
#include <cmath>

namespace simple_trace::analysis {
namespace {

constexpr double kNotableGrowth = 4;
constexpr size_t kMaxHistories = 100'000;

uint64_t place_of(const Call& call) {
  return (uint64_t{call.where.site->id} << 32) | (call.op->id << 3) |
         static_cast<uint64_t>(call.where.phase);
}

}  // namespace

void NormHistory::add(const Call& call, double norm) {
  if (std::isnan(norm)) return;
  if (by_place_.size() >= kMaxHistories && !by_place_.contains(place_of(call))) return;
  Recent& recent = by_place_[place_of(call)];
  StepNorm& newest = recent.norms[(recent.count + kSteps - 1) % kSteps];
  if (recent.count > 0 && newest.step == call.where.step) {
    newest.norm = std::max(newest.norm, norm);
  } else {
    recent.norms[recent.count++ % kSteps] = {call.where.step, norm};
  }
}

std::vector<StepNorm> NormHistory::growth_before(const Call& call) const {
  const auto found = by_place_.find(place_of(call));
  if (found == by_place_.end()) return {};
  const Recent& recent = found->second;
  std::vector<StepNorm> steps;
  for (size_t i = recent.count - std::min(recent.count, kSteps); i < recent.count; ++i) {
    if (recent.norms[i % kSteps].step < call.where.step) steps.push_back(recent.norms[i % kSteps]);
  }
  const bool grew = steps.size() > 2 && steps.back().norm > kNotableGrowth * steps.front().norm;
  return grew ? steps : std::vector<StepNorm>();
}

}  // namespace simple_trace::analysis
