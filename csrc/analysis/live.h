#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "analysis/nan/search.h"
#include "files/claim.h"

namespace simple_trace::analysis {

// The search for NaN, run live on the events of all of a process's threads. It never waits for a
// device: events queue up behind figures that are still to come.
class NanWatch final : public Consumer {
 public:
  // With `raises`, a report waits for take_error() instead of being printed. `recording` is one
  // that `keep` will overwrite, if there is any.
  NanWatch(bool raises, std::shared_ptr<files::Claim> recording)
      : raises_(raises), recording_(std::move(recording)) {}

  void call_into(const Call& call) override { add(call, true); }
  void step_out(const Call& call) override { add(call, false); }
  // Also prints a report that no op is left to raise.
  void flush() override;

  std::optional<std::string> take_error();
  // Waits for all figures, and forgets any report that is still to be raised.
  std::optional<Harm> take_first_finding();

 private:
  struct Queued {
    Call call;
    bool begins;
  };

  void add(const Call& call, bool begins);
  // It waits for figures at the end, or if the queue is full.
  void drain(values::Wait how);
  // Unlocks before it prints, since printing may need Python's lock.
  void tell(std::unique_lock<std::mutex> lock);
  std::string set_recording_aside();

  bool raises_;
  std::shared_ptr<files::Claim> recording_;
  std::mutex mutex_;
  NanSearch search_;
  std::deque<Queued> queue_;
  size_t told_ = 0;
  std::atomic<bool> has_error_{false};
  std::string error_;
};

}  // namespace simple_trace::analysis
