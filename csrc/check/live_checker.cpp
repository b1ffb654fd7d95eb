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

constexpr size_t kMostQueued = 8192;
constexpr size_t kMostReports = 5;

bool any_late(const Call& call, bool (*test)(const PendingStats&)) {
  const auto matches = [test](const Value& value) {
    return value.kind == Value::Kind::Tensor && value.tensor.late && test(*value.tensor.late);
  };
  return std::ranges::any_of(call.arguments, matches) || std::ranges::any_of(call.results, matches);
}

void wait_for_stats(Values& values, stats::Wait how) {
  for (Value& value : values) {
    const auto late = std::exchange(value.tensor.late, {});
    if (!late) continue;
    value.tensor.stats = late->wait(how);
    // The other kinds of gap are known, and reported, when the op runs.
    if (value.tensor.stats.gap == stats::Gap::NeverArrived)
      report_gap(value.tensor.device, stats::Gap::NeverArrived);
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
  if (queue_.empty() && !any_late(call, [](const PendingStats& /*late*/) { return true; })) {
    feed(call, begins);
  } else {
    if (delivery_.dump_store && !begins) delivery_.dump_store->hold(call);
    queue_.push_back({call, begins});
    drain(stats::Wait::InOp, kMostQueued);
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
  drain(stats::Wait::InOp, 0);
  accept_findings(delivery_.raises);
  print_pending(std::move(lock));
}

void LiveChecker::drain(stats::Wait how, size_t most_queued) {
  for (; !queue_.empty(); queue_.pop_front()) {
    Queued& next = queue_.front();
    if (next.training_event) {
      run_.add(*next.training_event);
      continue;
    }
    if (queue_.size() <= most_queued &&
        any_late(next.call, [](const PendingStats& late) { return !late.ready(); })) {
      return;
    }
    wait_for_stats(next.call.arguments, how);
    wait_for_stats(next.call.results, how);
    feed(next.call, next.begins);
    if (delivery_.dump_store && !next.begins) delivery_.dump_store->release(next.call);
  }
}

void LiveChecker::conclude() {
  drain(stats::Wait::AtEnd, 0);
  if (!delivery_.stops) run_.finish();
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
  conclude();
  print_pending(std::move(lock));
}

void LiveChecker::note_exception(const ExceptionEvent& exception) {
  std::unique_lock lock(mutex_);
  conclude();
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
  const std::lock_guard lock(mutex_);
  conclude();
  pending_.clear();
  return first_;
}

std::vector<Finding> LiveChecker::take_collected() {
  const std::lock_guard lock(mutex_);
  conclude();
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
