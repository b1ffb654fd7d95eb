#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "event/call.h"
#include "model/operands.h"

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
  int64_t begin(const Call& call, bool counted) {
    Timeline& timeline = timeline_of(call);
    const bool was_idle = timeline.running++ == 0 && timeline.idle_since_ns;
    if (!counted) return 0;
    timeline.is_counted = true;
    const int64_t gap_ns =
        was_idle ? std::max<int64_t>(0, call.time_ns - *timeline.idle_since_ns) : 0;
    first_ns_ = std::min(first_ns_, call.time_ns - (timeline.is_main ? gap_ns : 0));
    last_ns_ = std::max(last_ns_, call.time_ns);
    if (!was_idle) return 0;
    const Site& site = *call.where.site;
    const bool is_backward = model::is_backward(call);
    Line& line = (timeline.is_main ? of_main_threads_ : of_others_)
                     .try_emplace({site.file.id(), site.line, site.caller_file.id(),
                                   site.caller_line, is_backward},
                                  Line{&site, is_backward})
                     .first->second;
    ++line.times;
    line.total_ns = std::min(line.total_ns + gap_ns, kLongestNs);
    line.longest_ns = std::max(line.longest_ns, gap_ns);
    return timeline.is_main || of_main_threads_.empty() ? gap_ns : 0;
  }

  void end(const Call& call, bool counted) {
    Timeline& timeline = timeline_of(call);
    --timeline.running;
    // Nothing says when a call ended if its step-out is lost.
    timeline.idle_since_ns = call.duration_ns != kUntimed
                                 ? std::optional(call.time_ns + call.duration_ns)
                                 : std::nullopt;
    if (counted) last_ns_ = std::max(last_ns_, timeline.idle_since_ns.value_or(0));
  }

  // Of the main threads, since others mostly wait for work. If those ran no op, of all threads.
  [[nodiscard]] Totals totals() const {
    const auto count = [&](bool is_main) {
      return static_cast<size_t>(std::ranges::count_if(timelines_, [&](const auto& entry) {
        return entry.second.is_counted && entry.second.is_main == is_main;
      }));
    };
    const bool has_main = count(true) > 0;
    Totals totals{.wall_ns = std::max<int64_t>(0, last_ns_ - first_ns_),
                  .threads = count(has_main)};
    for (const auto& [place, line] : has_main ? of_main_threads_ : of_others_) {
      totals.idle_ns = std::min(totals.idle_ns + line.total_ns, kLongestNs);
      totals.lines.push_back(line);
    }
    std::ranges::stable_sort(totals.lines, std::greater(), &Line::total_ns);
    return totals;
  }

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

  Timeline& timeline_of(const Call& call) {
    const ThreadId& thread = call.thread;
    // Ranks on different hosts may have one pid.
    const int32_t process =
        thread.rank != process::kNoRank && !thread.is_in_worker() ? -1 - thread.rank : thread.pid;
    const bool is_main = thread.tid == thread.pid || model::is_backward(call);
    Timeline& timeline = timelines_[{process, is_main ? 0 : thread.tid}];
    timeline.is_main = is_main && !thread.is_in_worker();
    return timeline;
  }

  std::map<std::pair<int32_t, int32_t>, Timeline> timelines_;
  Lines of_main_threads_;
  Lines of_others_;
  int64_t first_ns_ = INT64_MAX;
  int64_t last_ns_ = 0;
};

}  // namespace simple_trace
