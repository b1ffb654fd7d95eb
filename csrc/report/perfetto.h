#pragma once

#include <cstdint>
#include <map>
#include <ostream>

#include "event/finding.h"
#include "report/headings.h"
#include "report/json.h"

namespace simple_trace {

// Writes a timeline in the JSON format that Perfetto and chrome://tracing open.
class PerfettoWriter {
 public:
  // Times count from `base_ns`, since those from the epoch have too many digits for a double.
  PerfettoWriter(std::ostream& out, int64_t base_ns);

  void add_counter(const ThreadId& thread, const std::string& name, int64_t time_ns,
                   const std::string& series, double value);
  // Add findings before the calls that they mark.
  void add_finding(const Finding& finding);
  // Each step, phase and module becomes a span around its calls.
  void add(const WholeCall& whole);
  void finish();

 private:
  struct Span {
    Heading heading;
    int64_t start_ns;
  };
  struct Thread {
    std::vector<Span> open;
    int64_t end_ns = 0;  // of its latest top-level call
  };

  void close_spans(const ThreadId& id, Thread& thread, size_t kept);
  void write_at(Json event, const ThreadId& thread, int64_t time_ns);
  void write(const Json& event);
  int64_t track_of(const ThreadId& thread);

  std::ostream& out_;
  int64_t base_ns_;
  int64_t end_ns_ = base_ns_;
  bool is_empty_ = true;
  std::map<std::pair<int32_t, int32_t>, int64_t> tracks_;  // by pid and rank
  std::map<ThreadId, Thread> threads_;
  std::vector<Heading> headings_;
  std::multimap<CallId, Json> marks_;  // whose calls have not come yet
};

}  // namespace simple_trace
