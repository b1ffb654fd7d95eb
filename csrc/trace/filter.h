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
  [[nodiscard]] bool judge(const Op& op) const;

  std::vector<std::string> wanted_ops_;
  std::vector<std::string> skipped_ops_;
  bool skips_views_;
  uint32_t depth_;
  bool shows_everything_;
  std::vector<std::optional<bool>> verdict_by_op_;
};

}  // namespace simple_trace
