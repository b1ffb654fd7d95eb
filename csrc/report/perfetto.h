#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <ostream>

#include "event/call.h"

namespace simple_trace {

// Writes calls as a timeline in the JSON format that Perfetto and chrome://tracing open.
class PerfettoWriter {
 public:
  // Times count from `base_ns`, or else from the first call.
  explicit PerfettoWriter(std::ostream& out, std::optional<int64_t> base_ns = {});

  void add(const WholeCall& whole);
  void finish();

 private:
  // A number for each process, since pids repeat across hosts.
  int64_t track_of(const ThreadId& thread);

  std::ostream& out_;
  std::optional<int64_t> base_ns_;
  bool is_empty_ = true;
  std::map<std::pair<int32_t, int32_t>, int64_t> tracks_;  // by pid and rank
};

}  // namespace simple_trace
