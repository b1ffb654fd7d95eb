#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <set>

#include "recording/calls_in_order.h"

namespace simple_trace {

// Writes calls as a timeline in the JSON format that Perfetto and chrome://tracing open.
class PerfettoWriter {
 public:
  explicit PerfettoWriter(std::ostream& out);

  void add(const recording::WholeCall& whole);
  void finish();

 private:
  std::ostream& out_;
  std::optional<int64_t> base_ns_;
  std::set<int32_t> named_processes_;
};

}  // namespace simple_trace
