#pragma once

#include <map>
#include <utility>
#include <vector>

#include "model/process.h"

namespace simple_trace::model {

// Where one rank has got to. A program without ranks has one, whose number is process::kNoRank.
struct Rank {
  int rank = process::kNoRank;
  recording::ProcessExit exit{};
  std::filesystem::path path{};
  LastCall last{};
  int64_t stopped_ns = 0;  // when an exception ended it, or 0
  bool was_interrupted = false;
  bool has_timed_out = false;  // see Process::has_timed_out()
  bool is_whole = true;        // its recording is not damaged, and was not switched off for a while

  [[nodiscard]] int64_t last_alive_ns() const {
    return stopped_ns != 0 ? stopped_ns : exit.alive_ns;
  }
  // For how long it is known to have run no op.
  [[nodiscard]] int64_t silence_ns() const {
    return std::max<int64_t>(0, last_alive_ns() - last.latest_ns());
  }
  // Whether that is far longer than it has had to wait before.
  [[nodiscard]] bool is_stuck() const {
    return has_timed_out || (!is_done() && silence_ns() >= kShortestHangNs &&
                             silence_ns() / 2 >= last.longest_wait_ns());
  }
  // Whether it has ended well, or stopped tracing.
  [[nodiscard]] bool is_done() const {
    using enum recording::ProcessExit::Kind;
    return stopped_ns == 0 && (exit.kind == Untraced || (exit.kind == Exited && exit.number == 0));
  }
};

// The model of all the processes of a job, from their recordings.
class Job {
 public:
  void add(Process process, Coverage& coverage) {
    constexpr size_t kMostWorkersWithErrors = 256;
    extent.add(process.extent);
    longest_training = std::max(longest_training, process.longest_training);
    Groups own = std::exchange(process.groups, {});
    // Of several recordings with one rank, all but the first are of other runs.
    if (!process.exit.is_helper && ranks.try_emplace(process.rank, rank_of(process)).second)
      groups.merge(std::move(own), coverage);
    // A worker's op may have failed for its parent.
    if (!process.exit.is_helper || process.exit.died() || !process.exceptions.empty() ||
        (!process.failures.raised.empty() && workers_with_errors_++ < kMostWorkersWithErrors)) {
      processes.push_back(std::move(process));
    }
  }

  std::vector<Process> processes;  // of the workers, only those in which something failed
  std::map<int, Rank> ranks;
  Groups groups;
  Extent extent;
  int64_t longest_training = 0;

 private:
  static Rank rank_of(const Process& process) {
    // The last calls of a damaged recording may be among those that are lost.
    Rank rank{.rank = process.rank,
              .exit = process.is_damaged ? recording::ProcessExit{} : process.exit,
              .path = process.path,
              .last = process.last,
              .has_timed_out = process.has_timed_out(),
              .is_whole = !process.is_damaged && !process.details.intermittent};
    for (const ExceptionEvent& exception : process.exceptions) {
      if (exception.reach != ExceptionEvent::Reach::Process && !rank.exit.exited_with_error())
        continue;
      rank.stopped_ns = exception.raising.time_ns;
      rank.was_interrupted = exception.is_interrupt();
    }
    return rank;
  }

  size_t workers_with_errors_ = 0;
};

}  // namespace simple_trace::model
