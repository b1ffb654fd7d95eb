#pragma once

#include <memory>
#include <vector>

#include "event/consumer.h"
#include "session/option_syntax.h"
#include "session/options.h"

namespace simple_trace {

// What follows from a set of options alone. Working it out takes longer than a short request does,
// so the latest plans are remembered.
struct Plan {
  // Throws std::invalid_argument for a bad option.
  static std::shared_ptr<const Plan> of(const Settings& given);

  Settings options;  // in their canonical spelling
  Needs needs;
  StepRange step_range;
  int signal;
  std::vector<size_t> consumers;  // their rows in the table
  bool has_rules = false;         // rules run live, and stay on inside other blocks
  // A recording is the only consumer, and nothing else needs the descriptions of calls.
  bool takes_digests = false;
};

}  // namespace simple_trace
