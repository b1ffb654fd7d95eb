#pragma once

#include "check/checker.h"

namespace simple_trace::rules {

extern const Analysis kCheck;  // it has every rule
extern const Analysis kNanSearch;
extern const Analysis kMemoryReport;

// The list for these values of `ignore=`. Throws std::invalid_argument with the remedy.
inline std::shared_ptr<const IgnoreList> ignoring(const std::vector<std::string>& typed) {
  return std::make_shared<IgnoreList>(typed, kCheck.rules);
}

}  // namespace simple_trace::rules
