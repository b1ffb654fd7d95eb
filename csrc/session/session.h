#pragma once

#include <simple_trace/simple_trace.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "base/coverage.h"
#include "base/signals.h"
#include "event/call.h"
#include "event/consumer.h"
#include "session/filter.h"
#include "session/plan.h"
#include "session/steps.h"

namespace simple_trace {

class Destination;
struct MemoryAccount;
namespace dump {
class DumpFolder;
}
namespace rules {
class IgnoreList;
}
namespace recording {
class BlockFile;
}

// The options and the output of one call of enable or one guard, for all its threads.
class Session {
 public:
  // Throws std::invalid_argument for a bad option or an unwritable path.
  explicit Session(const Settings& given);

  const uint64_t id;  // never 0
  const std::shared_ptr<const Plan> plan;
  const Settings& options;
  const Needs& needs;
  const std::shared_ptr<Destination> destination;
  const std::shared_ptr<const dump::DumpFolder> dumps;  // null without `dump=`
  const SignalSwitch signal;
  const StepRange& step_range;
  const bool needs_where;  // to show it, or to choose ops by it
  const std::shared_ptr<Steps> steps;

  Globs globs;
  std::unique_ptr<UsedStorages> storages;               // use it under process::mutex()
  const std::shared_ptr<MemoryAccount> memory_account;  // shared by the sessions of one recording
  std::atomic<bool> ended{false};
  std::atomic<bool> passed_over_steps{false};  // an op was outside `step_range`
  std::atomic<bool> failed{false};
  // While it is idle, no op is intercepted or slowed. Change it under process::mutex().
  std::atomic<bool> is_idle{false};

  // It changes whenever ops may have run that the session did not see.
  [[nodiscard]] uint64_t interruptions() const { return process::generation - switches_survived; }
  std::atomic<uint64_t> switches_survived{0};  // those through which it has stayed on

  // Whether no op is wanted now, and none is needed to find out when the range of steps begins.
  [[nodiscard]] bool may_idle() const;

  struct Receiver {
    std::shared_ptr<Consumer> consumer;
    bool is_filtered;
    size_t row;  // among the plan's consumers
  };
  // A consumer that fails is dropped, and the others go on. If it was the last, this throws.
  template <class Work>
  [[gnu::always_inline]] void with_row(size_t row, const Work& work) {
    if ((failed_rows_.load(std::memory_order_relaxed) >> row) % 2 == 1) [[unlikely]]
      return;
    try {
      work();
    } catch (const std::exception& failure) {
      if (!drop_row(row, failure.what())) throw;
    }
  }
  // The consumers of one thread's calls. The first call in each process opens the output. Call it
  // under process::mutex().
  std::vector<Receiver> open(const ThreadId& thread);
  // Null without `dump=`. It is valid after open(), under the same lock.
  [[nodiscard]] DumpStore* store() const { return store_.get(); }
  // Collects pending statistics from devices, and reports what is left to report. Hold no lock.
  void flush();
  // These three do nothing unless this process has traced an op, except that an exception before
  // the first op of a recording opens it. Hold no lock.
  void note_exception(ExceptionEvent exception);
  void start_afresh();
  // `others` are the living sessions, which may be writing to the same output.
  void note_live_storages(std::span<const std::shared_ptr<Session>> others);
  // In the table's order, so that a recording is complete before a rule copies it.
  [[nodiscard]] std::vector<Receiver> consumers() const;

  // What the session as a whole has not seen. It goes into the recording too. These take the lock.
  void add_to_coverage(const Coverage& more, bool stops_recording = false);
  [[nodiscard]] Coverage coverage() const;
  // `what` is such as "the recording", or "tracing" for all of it.
  void note_stop(std::string_view what, std::string_view reason, bool stops_recording);
  // The program has hidden an op with no_trace.
  void note_hidden_op();

  // Call it when the session ends, with no lock held. It reports the options that matched nothing.
  void report_unmatched() const;

 private:
  struct OpenRow {
    std::function<std::shared_ptr<Consumer>(const ThreadId&)> consumer_for;
    bool is_filtered = false;
    std::vector<std::weak_ptr<Consumer>> consumers{};
  };

  // Returns false if no row is left.
  bool drop_row(size_t row, std::string_view reason);
  [[nodiscard]] bool is_in_enabling_process() const;
  // For a thread that may have no sink, because it ran no op or the session is idle.
  std::vector<Receiver> receivers_of(const ThreadId& thread);
  [[nodiscard]] std::vector<std::string> unmatched_ranks() const;

  std::shared_ptr<const rules::IgnoreList> ignored_;
  bool prints_to_descriptor_ = false;
  int64_t childrens_work_before_;
  uint32_t forks_ = process::forks;
  std::vector<OpenRow> rows_;
  std::atomic<uint64_t> failed_rows_{0};  // a bit for each
  std::shared_ptr<DumpStore> store_;
  std::shared_ptr<recording::BlockFile> recording_;
  Coverage coverage_;
  std::atomic<bool> has_hidden_ops_{false};
  int32_t opened_by_pid_ = 0;
  int32_t opened_for_rank_ = process::kNoRank;
};

}  // namespace simple_trace
