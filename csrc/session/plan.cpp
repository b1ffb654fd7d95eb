#include "session/plan.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include "base/leaked_singleton.h"
#include "session/consumers.h"

namespace simple_trace {
namespace {

constexpr size_t kMostPlans = 64;

struct RememberedPlan {
  Settings given;
  std::shared_ptr<const Plan> plan;
};

Plan make_plan(const Settings& given) {
  const Settings options = normalised(given);
  Plan plan{
      options, needs_of(options), parse_steps(options.steps), parse_signal(options.signal), {}};
  for (size_t row = 0; row < consumer_table().size(); ++row) {
    if (!consumer_table()[row].needs(options)) continue;
    plan.consumers.push_back(row);
    plan.has_rules |= consumer_table()[row].runs_rules;
  }
  const Details& details = plan.needs.details;
  plan.takes_digests = is_recording(options) && plan.consumers.size() == 1 && details.shapes &&
                       details.where && !details.stats.any() && !details.memory;
  return plan;
}

}  // namespace

std::shared_ptr<const Plan> Plan::of(const Settings& given) {
  const std::lock_guard lock(process::mutex());
  auto& latest = leaked_singleton([] { return std::deque<RememberedPlan>(); });
  const auto found = std::ranges::find(latest, given, &RememberedPlan::given);
  if (found != latest.end()) return found->plan;
  latest.push_front({given, std::make_shared<Plan>(make_plan(given))});
  if (latest.size() > kMostPlans) latest.pop_back();
  return latest.front().plan;
}

}  // namespace simple_trace
