#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "analysis/analysis.h"
#include "event/consumer.h"
#include "files/claim.h"

namespace simple_trace::analysis {

// Runs an analysis on the calls of all of a process's threads, and prints or raises what it finds.
// It does not make the program wait for a device: calls queue up until their figures have come.
class LiveAnalysis final : public Consumer {
 public:
  // With `raises`, a certain finding waits for take_error() and is not printed. If `keep` is going
  // to overwrite a `recording`, the first finding saves a copy of it.
  LiveAnalysis(std::unique_ptr<Analysis> analysis, bool raises,
               std::weak_ptr<files::Claim> recording);

  void call_into(const Call& call) override { add(call, true); }
  void step_out(const Call& call) override { add(call, false); }
  // It also prints a finding that no op is left to raise.
  void flush() override;
  std::optional<std::string> take_error() override;
  // Waits for all figures. No finding so far will then be printed or raised.
  std::optional<Finding> take_first_finding();

 private:
  struct Queued {
    Call call;
    bool begins;
  };

  void add(const Call& call, bool begins);
  // It waits for figures only at the end, or if the queue is full.
  void drain(values::Wait how);
  // It unlocks before it prints, because printing may need Python's lock.
  void report_findings(std::unique_lock<std::mutex> lock);
  std::vector<Finding> findings_to_report();
  void save_recording(Finding& finding);

  std::unique_ptr<Analysis> analysis_;
  bool raises_;
  std::weak_ptr<files::Claim> recording_;
  std::mutex mutex_;
  std::deque<Queued> queue_;
  std::optional<Finding> first_;
  size_t reported_ = 0;
  std::atomic<bool> has_error_{false};
  std::string error_;
};

}  // namespace simple_trace::analysis
