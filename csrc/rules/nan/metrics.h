#pragma once

#include <set>
#include <string_view>
#include <unordered_set>

#include "rules/nan/cause.h"

namespace simple_trace::rules::nan {

// Tells a metric that is undefined from a fault in a model. A metric may be a module too, so only
// those that use parameters count as models.
class Metrics {
 public:
  void add(const Call& call);
  // For a call that has made NaN or Inf in that result.
  [[nodiscard]] bool is_metric(const Call& call, size_t result, const Cause& cause) const;

 private:
  // Whether the module, or one inside it, has used a parameter.
  [[nodiscard]] bool is_model(Symbol module) const;

  std::unordered_set<uint32_t> sites_with_parameters_;
  std::set<std::string_view> modules_with_parameters_;
};

}  // namespace simple_trace::rules::nan
