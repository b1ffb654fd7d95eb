#include "rules/nan/metrics.h"

#include <algorithm>

#include "model/operands.h"

namespace simple_trace::rules::nan {

bool Metrics::is_metric(const Call& call, size_t result, const Cause& cause) const {
  if (call.where.phase != Phase::Forward) return false;
  const Symbol module = call.where.site->module;
  const bool is_number = call.results[result].tensor.elements() == 1;
  // As the signal-to-noise ratio of a perfect copy is.
  if (cause.is_exact) return is_number && !module.empty() && !is_model(module);
  const bool divides_counts = std::ranges::none_of(
      call.arguments, [](const Value& input) { return model::is_floating_point(input.tensor); });
  return cause.is_undefined() && (is_number || divides_counts || !is_model(module));
}

void Metrics::add(const Call& call) {
  if (call.depth != 0 || call.where.phase != Phase::Forward) return;
  const Site& site = *call.where.site;
  if (!site.module.empty() && model::takes_parameter(call) &&
      sites_with_parameters_.insert(site.id).second)
    modules_with_parameters_.insert(site.module.text());
}

bool Metrics::is_model(Symbol module) const {
  const std::string inside = std::string(module.text()) + '.';
  const auto first = modules_with_parameters_.lower_bound(inside);
  return modules_with_parameters_.contains(module.text()) ||
         (first != modules_with_parameters_.end() && first->starts_with(inside));
}

}  // namespace simple_trace::rules::nan
