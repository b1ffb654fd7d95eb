#include "check/live_checker.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/leaked_singleton.h"
#include "base/line_writer.h"
#include "base/messages.h"
#include "check/spool.h"
#include "report/crash_line.h"
#include "report/json.h"

namespace simple_trace::rules {
namespace {

// At this length of the queue, the thread whose call is first in it waits for its device. That
// device may be waiting for another thread, so those wait only at twice the length.
constexpr size_t kMostQueued = 8192;
// If the device does not answer, statistics are given up only at this length.
constexpr size_t kMostQueuedWhileStuck = 4 * kMostQueued;
constexpr size_t kMostReports = 5;

template <class Visit>
void for_each_late(const Call& call, const Visit& visit) {
  for (const Values* values : {&call.arguments, &call.results}) {
    for (const Value& value : *values) {
      if (value.kind == Value::Kind::Tensor && value.tensor.late) visit(value.tensor.late);
    }
  }
}

bool has_late(const Call& call) {
  bool any = false;
  for_each_late(call, [&](const auto& /*late*/) { any = true; });
  return any;
}

// Null if all its statistics have come.
std::shared_ptr<const PendingStats> first_awaited(const Call& call) {
  std::shared_ptr<const PendingStats> first;
  for_each_late(call, [&](const auto& late) {
    if (!first && !late->ready()) first = late;
  });
  return first;
}

void take_late_stats(Values& values) {
  for (Value& value : values) {
    if (const auto late = std::exchange(value.tensor.late, {})) value.tensor.stats = late->get();
  }
}

std::pair<const Op*, const Site*> place_of(const Finding& finding) {
  const Call& call = finding.calls.front().call;
  return {call.op, call.where.site};
}

// Each request has a checker of its own, and a fault may recur in all of them.
bool has_been_reported_often(const Finding& finding) {
  constexpr size_t kMostPlaces = 1000;
  if (finding.calls.empty()) return false;
  const std::tuple place(place_of(finding), finding.certain, finding.grade);
  const std::lock_guard lock(process::mutex());
  auto& counts =
      leaked_singleton([] { return std::map<std::remove_const_t<decltype(place)>, size_t>(); });
  if (counts.size() == kMostPlaces && !counts.contains(place)) counts.clear();
  return ++counts[place] > kMostReports;
}

}  // namespace

LiveChecker::LiveChecker(const Analysis& analysis, Setup setup, Delivery delivery,
                         std::weak_ptr<files::OutputFile> recording)
    : setup_(std::move(setup)),
      delivery_(std::move(delivery)),
      run_(analysis.parts, delivery_.dump_store.get()),
      checker_(analysis, setup_, run_),
      recording_(std::move(recording)) {}

void LiveChecker::add(const Call& call, bool begins) {
  std::unique_lock lock(mutex_);
  if (queue_.empty() && !has_late(call)) {
    feed(call, begins);
  } else {
    if (delivery_.dump_store && !begins) delivery_.dump_store->hold(call);
    queue_.push_back({call, begins});
    keep_pace(lock, call.thread);
  }
  if (checker_.findings.empty()) [[likely]]
    return;
  if (delivery_.stops) return accept_stops(call.thread);
  accept_findings(delivery_.raises);
  print_pending(std::move(lock));
}

void LiveChecker::feed(const Call& call, bool begins) {
  if (begins) return run_.begin(call);
  run_.end(call);
  // Whoever collects the findings does not see the messages about gaps.
  const bool is_collected = delivery_.collects || !delivery_.spool.empty();
  if (is_collected && !call.op->is(Op::kView | Op::kDelegates | Op::kAllocation))
    count_gaps(call, call.results, gaps_);
}

// Any finding is handed on at the next call.
void LiveChecker::note_training_event(const TrainingEvent& training_event) {
  const std::lock_guard lock(mutex_);
  if (queue_.empty()) return run_.add(training_event);
  queue_.push_back({{}, false, std::make_shared<TrainingEvent>(training_event)});
}

void LiveChecker::catch_up() {
  std::unique_lock lock(mutex_);
  drain(lock, stats::Wait::InOp);
  accept_findings(delivery_.raises);
  print_pending(std::move(lock));
}

void LiveChecker::keep_pace(std::unique_lock<std::mutex>& lock, const ThreadId& thread) {
  while (!queue_.empty()) {
    const Call& oldest = queue_.front().call;
    const auto awaited = first_awaited(oldest);
    if (!awaited || queue_.size() > kMostQueuedWhileStuck) {
      feed_oldest();
      continue;
    }
    if (queue_.size() <= (oldest.thread == thread ? 1 : 2) * kMostQueued) return;
    lock.unlock();
    awaited->wait(stats::Wait::InOp);
    lock.lock();
    if (!awaited->ready()) return;
  }
}

void LiveChecker::drain(std::unique_lock<std::mutex>& lock, stats::Wait how) {
  const uint64_t end = dequeued_ + queue_.size();
  std::vector<std::shared_ptr<const PendingStats>> awaited;
  for (const Queued& queued : queue_)
    for_each_late(queued.call, [&](const auto& late) { awaited.push_back(late); });
  lock.unlock();
  for (const auto& late : awaited) late->wait(how);
  lock.lock();
  while (dequeued_ < end) feed_oldest();
}

void LiveChecker::feed_oldest() {
  Queued& oldest = queue_.front();
  if (oldest.training_event) {
    run_.add(*oldest.training_event);
  } else {
    take_late_stats(oldest.call.arguments);
    take_late_stats(oldest.call.results);
    feed(oldest.call, oldest.begins);
    if (delivery_.dump_store && !oldest.begins) delivery_.dump_store->release(oldest.call);
  }
  queue_.pop_front();
  ++dequeued_;
}

void LiveChecker::conclude(std::unique_lock<std::mutex>& lock, bool has_failed) {
  drain(lock, stats::Wait::AtEnd);
  if (!delivery_.stops) run_.finish(has_failed);
  if (has_error_.exchange(false)) pending_.push_back(std::move(error_));
  accept_findings(/*may_raise=*/false);
  Coverage all = run_.coverage;
  add_gaps(std::exchange(gaps_, {}), all);
  Coverage news;
  for (const std::string& loss : all.losses()) {
    if (losses_told_.insert(loss).second) news.lose(loss);
  }
  if (auto incomplete = news.incomplete()) add_notice(*std::move(incomplete));
}

void LiveChecker::add_notice(std::string text) {
  pending_.push_back({.message = std::move(text), .certain = false, .was_asked_for = true});
}

void LiveChecker::flush() {
  std::unique_lock lock(mutex_);
  conclude(lock);
  print_pending(std::move(lock));
}

void LiveChecker::note_exception(const ExceptionEvent& exception) {
  std::unique_lock lock(mutex_);
  conclude(lock, /*has_failed=*/true);
  // It has ended a child, whose parent may never ask how that ended.
  if (exception.was_raised_by_tracer() && last_raised_)
    pending_.push_back(*std::exchange(last_raised_, {}));
  run_.events.exception_raised(exception);
  // What ended the program is reported however much came before, and `keep` cannot overwrite it.
  for (Finding& finding : checker_.findings.take()) {
    save_dump(finding);
    pending_.push_back(std::move(finding));
  }
  print_pending(std::move(lock));
}

void LiveChecker::note_crash(const Crash& crash) const noexcept {
  if (!delivery_.reports_crashes) return;
  using enum CrashLine::Style;
  const bool advises = delivery_.dumps && !delivery_.dumps->has_asked_calls();
  LineWriter(Console::Err, /*to_descriptor=*/true)
      .write_last_words(CrashLine(crash, advises ? MessageWithDump : Message).text());
}

void LiveChecker::start_afresh() {
  const std::lock_guard lock(mutex_);
  reported_.clear();
  left_out_.clear();
  stops_made_ = 0;
  checker_.report_again(/*is_new_cell=*/true);
}

bool LiveChecker::admits(const Finding& finding) {
  const size_t count = ++reported_[{finding.rule, finding.certain, finding.grade}];
  if (count <= kMostReports) return true;
  if (!finding.calls.empty()) left_out_.insert(place_of(finding));
  if (count == kMostReports + 1 &&
      !(delivery_.is_one_of_many && has_been_reported_often(finding))) {
    add_notice(fmt::format(
        "further {} of this kind are left out: to see them all, record with output=run.trace and "
        "run simple-trace check",
        finding.certain ? "findings" : "hints"));
  }
  return false;
}

void LiveChecker::accept_findings(bool may_raise) {
  std::vector<Finding> findings = checker_.findings.take();
  sort_findings(findings);
  for (Finding& finding : findings) {
    if (finding.is_repeat && !left_out_.contains(place_of(finding))) continue;
    if (finding.certain && !first_) first_ = finding;
    const bool raises = may_raise && finding.certain && !has_error_;
    if (!raises && !admits(finding)) continue;
    const bool is_stale = delivery_.is_one_of_many && has_been_reported_often(finding);
    if (is_stale && !raises) continue;
    if (finding.certain && !is_stale) save_recording(finding);
    if (finding.certain) save_dump(finding);
    if (raises) {
      error_ = std::move(finding);
      has_error_ = true;
    } else {
      pending_.push_back(std::move(finding));
    }
  }
}

void LiveChecker::accept_stops(const ThreadId& thread) {
  for (Finding& finding : checker_.findings.take()) {
    if (!finding.certain || stops_.contains(thread) || ++stops_made_ > kMostReports) continue;
    finding.message.insert(0, "stop=nan stops because ");
    stops_[thread] = finding_message(finding);
    has_stops_ = true;
  }
}

std::optional<std::string> LiveChecker::take_stop(const ThreadId& thread) {
  if (!has_stops_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::lock_guard lock(mutex_);
  const auto stop = stops_.extract(thread);
  has_stops_ = !stops_.empty();
  return stop ? std::optional(stop.mapped()) : std::nullopt;
}

void LiveChecker::save_dump(Finding& finding) const {
  if (finding.dump && delivery_.dumps) delivery_.dumps->save(finding);
}

void LiveChecker::print_pending(std::unique_lock<std::mutex> lock) {
  if (delivery_.collects) return;
  const std::vector<Finding> findings = std::exchange(pending_, {});
  lock.unlock();
  for (const Finding& finding : findings) {
    const std::string text = finding_message(finding);
    if (!delivery_.spool.empty()) add_to_spool(delivery_.spool, finding.certain, text);
    report(text);
  }
}

std::optional<FindingError> LiveChecker::take_error() {
  if (!has_error_.load(std::memory_order_relaxed)) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (!has_error_.exchange(false)) return std::nullopt;
  checker_.report_again(/*is_new_cell=*/false);
  if (!delivery_.spool.empty()) last_raised_ = error_;
  return FindingError{finding_message(error_), json_text(finding_json(error_)),
                      error_.rule == "nan"};
}

std::optional<Finding> LiveChecker::take_first_finding() {
  std::unique_lock lock(mutex_);
  conclude(lock);
  pending_.clear();
  return first_;
}

std::vector<Finding> LiveChecker::take_collected() {
  std::unique_lock lock(mutex_);
  conclude(lock);
  return std::exchange(pending_, {});
}

void LiveChecker::save_recording(Finding& finding) {
  try {
    const std::lock_guard lock(process::mutex());
    if (const auto output_file = std::exchange(recording_, {}).lock())
      finding.add("saved", output_file->save_copy().native());
  } catch (const std::exception& failure) {
    finding.add("saved", std::string("no copy of the recording: ") + failure.what());
  }
}

}  // namespace simple_trace::rules
