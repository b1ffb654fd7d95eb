#pragma once

#include <simple_trace/simple_trace.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "trace/event.h"

namespace simple_trace {

// Decides which calls are shown. It remembers its verdicts, so each thread needs its own.
class Filter {
 public:
  explicit Filter(const Options& options);

  bool shows(const Call& call) { return shows_everything_ || passes(call); }

 private:
  bool passes(const Call& call);

  Options options_;
  bool skips_views_;
  bool shows_everything_;
  std::vector<std::optional<bool>> by_op_;
  std::vector<std::optional<bool>> by_module_;
  std::vector<std::optional<bool>> by_phase_;
};

bool includes_rank(const Options& options, int rank);

}  // namespace simple_trace
