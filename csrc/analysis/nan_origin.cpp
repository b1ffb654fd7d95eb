#include "analysis/nan_origin.h"

#include <tuple>
#include <utility>

namespace simple_trace::analysis {

Label better(const Label& a, const Label& b) {
  const auto rank = [](const Label& label) {
    const Origin& origin = *label->origin;
    return std::tuple(origin.kind == Origin::Kind::Deliberate,
                      origin.kind == Origin::Kind::Uninitialised, origin.serial);
  };
  return !a || (b && rank(b) < rank(a)) ? b : a;
}

Label extended(const Label& label, const Call& call, bool changes_kind) {
  const Where& last = label->hops.empty() ? label->origin->call.where : label->hops.back().where;
  const bool moves = last.site != call.where.site || last.phase != call.where.phase;
  if (!moves && (label->changed_kind || !changes_kind)) return label;
  Trail trail = *label;
  trail.changed_kind |= changes_kind;
  if (moves) trail.hops.push_back({call.op, call.where});
  if (trail.hops.size() > Trail::kMaxHops) {
    trail.hops.erase(trail.hops.begin() + Trail::kFirstHops);
    ++trail.hops_left_out;
  }
  return std::make_shared<Trail>(std::move(trail));
}

}  // namespace simple_trace::analysis
