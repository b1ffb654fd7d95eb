#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "check/checker.h"
#include "dump/dump_folder.h"
#include "event/consumer.h"
#include "recording/files/output_file.h"

namespace simple_trace::rules {

// Runs rules on the calls of all of a process's threads, and prints or raises what they find.
// It does not make the program wait for a device: calls queue up until their statistics have come.
class LiveChecker final : public Consumer {
 public:
  // What becomes of findings, instead of being printed.
  struct Delivery {
    bool raises = false;    // a certain one waits for take_error()
    bool collects = false;  // the others wait for take_collected()
    std::string spool{};    // or else go to this file, for the process that collects them
    bool reports_crashes = false;
    bool is_one_of_many = false;  // so a finding that others have often printed is dropped
    bool stops = false;           // a certain one waits for take_stop(), and hints are dropped
    // With `dump=`.
    std::shared_ptr<const dump::DumpFolder> dumps{};
    std::shared_ptr<DumpStore> dump_store{};
  };

  // If `keep` is going to overwrite a `recording`, the first finding saves a copy of it.
  LiveChecker(const Analysis& analysis, Setup setup, Delivery delivery,
              std::weak_ptr<files::OutputFile> recording);

  void call_into(const Call& call) override { add(call, true); }
  void step_out(const Call& call) override { add(call, false); }
  void note_training_event(const TrainingEvent& training_event) override;
  // It also prints a finding that no op is left to raise.
  void flush() override;
  void note_exception(const ExceptionEvent& exception) override;
  void note_crash(const Crash& crash) const noexcept override;
  void start_afresh() override;
  std::optional<FindingError> take_error() override;
  std::optional<std::string> take_stop(const ThreadId& thread) override;
  void catch_up() override;
  // These two wait for all statistics. No finding so far will then be printed or raised.
  std::optional<Finding> take_first_finding();
  std::vector<Finding> take_collected();

 private:
  struct Queued {
    Call call;
    bool begins;
    std::shared_ptr<const TrainingEvent> training_event{};  // in place of the call
  };

  void add(const Call& call, bool begins);
  // Keeps the queue short, if the devices answer. Like the next two, it unlocks while it waits.
  void keep_pace(std::unique_lock<std::mutex>& lock, const ThreadId& thread);
  // Feeds all that is queued, with whatever statistics come in time.
  void drain(std::unique_lock<std::mutex>& lock, stats::Wait how);
  // Decides all that is open, and gives up on raising a finding that no op has raised so far.
  void conclude(std::unique_lock<std::mutex>& lock, bool has_failed = false);
  void feed_oldest();
  // It unlocks before it prints, because printing may need Python's lock.
  void print_pending(std::unique_lock<std::mutex> lock);
  void feed(const Call& call, bool begins);
  void accept_findings(bool may_raise);
  // Whether the limit on the number of reports leaves room for it.
  bool admits(const Finding& finding);
  void add_notice(std::string text);
  void accept_stops(const ThreadId& thread);
  void save_recording(Finding& finding);
  void save_dump(Finding& finding) const;

  Setup setup_;
  Delivery delivery_;
  model::Run run_;
  Checker checker_;
  std::weak_ptr<files::OutputFile> recording_;
  std::mutex mutex_;
  std::deque<Queued> queue_;
  uint64_t dequeued_ = 0;
  std::optional<Finding> first_;  // that is certain
  std::vector<Finding> pending_;  // to be printed or collected
  std::map<std::tuple<std::string, bool, Finding::Grade>, size_t> reported_;
  std::set<std::pair<const Op*, const Site*>> left_out_;  // the places of those past the limit
  size_t stops_made_ = 0;
  std::vector<GapCount> gaps_;
  std::set<std::string> losses_told_;
  std::optional<Finding> last_raised_;  // only with a spool
  std::atomic<bool> has_error_{false};
  Finding error_;
  std::atomic<bool> has_stops_{false};
  std::map<ThreadId, std::string> stops_;
};

}  // namespace simple_trace::rules
