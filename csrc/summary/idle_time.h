#pragma once

#include <map>
#include <optional>
#include <vector>

#include "event/call.h"

namespace simple_trace {

// The time in which a program ran no op, by the line whose op came next. That is where it loads
// data, runs Python or waits. A main thread and the backward passes that it waits for count as one.
class IdleTime {
 public:
  struct Line {
    const Site* site;
    bool is_backward;
    uint64_t times = 0;
    int64_t total_ns = 0;
    int64_t longest_ns = 0;
  };
  struct Totals {
    int64_t wall_ns = 0;
    int64_t idle_ns = 0;
    size_t threads = 0;         // that `idle_ns` adds up
    std::vector<Line> lines{};  // the longest first
  };

  // Give these the top-level calls. One that is not `counted` only ends or begins a gap. The first
  // returns the gap before the call, if it is of a thread that totals() adds up.
  int64_t begin(const Call& call, bool counted);
  void end(const Call& call, bool counted);
  // Of the main threads, since others mostly wait for work. If those ran no op, of all threads.
  [[nodiscard]] Totals totals() const;

 private:
  // Keeps the sums of a damaged recording from overflowing.
  static constexpr int64_t kLongestNs = int64_t{1} << 61;

  using Lines = std::map<std::tuple<uint32_t, int32_t, uint32_t, int32_t, bool>, Line>;
  struct Timeline {
    int running = 0;
    std::optional<int64_t> idle_since_ns{};
    bool is_counted = false;
    bool is_main = false;
  };

  Timeline& timeline_of(const Call& call);

  std::map<std::pair<int32_t, int32_t>, Timeline> timelines_;
  Lines of_main_threads_;
  Lines of_others_;
  int64_t first_ns_ = INT64_MAX;
  int64_t last_ns_ = 0;
};

}  // namespace simple_trace
