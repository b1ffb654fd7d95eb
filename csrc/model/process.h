#pragma once

#include <deque>
#include <filesystem>

#include "event/consumer.h"
#include "model/collectives.h"
#include "model/extent.h"
#include "model/failures.h"
#include "model/last_call.h"
#include "recording/read/process_exit.h"

namespace simple_trace::model {

inline constexpr int64_t kShortestHangNs = 1'000'000'000;

// What is known about a process as a whole, which outlasts its Run. Workers that take turns at one
// file count as one. In live tracing only the first two members are filled.
struct Process {
  FailureLog failures{};
  LastCall last{};

  std::filesystem::path path{};
  Details details{};
  int rank = process::kNoRank;
  recording::ProcessExit exit{};
  std::deque<ExceptionEvent> exceptions{};  // the last few
  bool has_dropped_exceptions = false;
  bool is_trimmed = false;  // see Reader::trimmed()
  bool is_damaged = false;  // or cut short
  Groups groups{};
  Extent extent{};
  int64_t longest_training = 0;  // see Training::longest_training()

  // Whether it looks as if a backend's watchdog ended it: it has made collectives, and a thread
  // that ran no op aborted it while no kernel was computing on the CPU. NCCL's does that when a
  // collective has timed out or a peer has gone.
  [[nodiscard]] bool was_aborted_by_watchdog() const;
  // And it had been waiting by then.
  [[nodiscard]] bool has_timed_out() const {
    return was_aborted_by_watchdog() && exit.alive_ns - last.latest_ns() >= kShortestHangNs;
  }
};

}  // namespace simple_trace::model
