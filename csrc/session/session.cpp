#include "session/session.h"

#include <spdlog/fmt/fmt.h>
#include <sys/resource.h>

#include <bit>
#include <mutex>
#include <set>

#include "base/clock.h"
#include "base/console.h"
#include "base/leaked_singleton.h"
#include "base/line_writer.h"
#include "base/messages.h"
#include "base/text.h"
#include "check/spool.h"
#include "rules/registry.h"
#include "session/consumers.h"
#include "session/destination.h"
#include "session/hooks.h"
#include "session/options.h"
#include "session/thread_names.h"

namespace simple_trace {
namespace {

std::atomic<uint64_t> sessions_made{0};

std::shared_ptr<Destination> destination_of(const Options& options) {
  trust_redirection(Console::Err);
  if (!is_recording(options)) trust_redirection(Console::Out);
  const std::lock_guard lock(process::mutex());
  return Destination::named(options.output);
}

// This number grows whenever a child process ends, which shows that the process had children.
int64_t childrens_work() {
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  return usage.ru_minflt;
}

// Without this, a guard around each request would repeat the same complaint every time.
bool is_first_time(const std::string& complaint) {
  constexpr size_t kMostComplaints = 100;
  const std::lock_guard lock(process::mutex());
  auto& said = leaked_singleton([] { return std::set<std::string>(); });
  return said.size() < kMostComplaints && said.insert(complaint).second;
}

}  // namespace

Session::Session(const Settings& given)
    : id(++sessions_made),
      plan(Plan::of(given)),
      options(plan->options),
      needs(plan->needs),
      destination(destination_of(options)),
      dumps(options.dump.empty() ? nullptr
                                 : std::make_shared<dump::DumpFolder>(options.dump, options.at)),
      signal(plan->signal),
      step_range(plan->step_range),
      needs_where(needs.details.where || needs.explanations || !options.module.empty() ||
                  !options.phase.empty() || !options.steps.empty()),
      steps(destination->console() || !options.spool.empty() ? std::make_shared<Steps>()
                                                             : destination->steps),
      globs(options),
      memory_account(is_recording(options) ? destination->memory_account
                                           : std::make_shared<MemoryAccount>()),
      ignored_(rules::ignoring(options.ignore)),
      childrens_work_before_(options.rank.empty() ? 0 : childrens_work()) {
  // Ask now, because Python cannot be called under the lock that open() needs.
  const auto console = needs.waits_for_devices ? destination->console() : std::nullopt;
  prints_to_descriptor_ = console && prints_to_descriptor(*console);
  const std::lock_guard lock(process::mutex());
  coverage_ = process_coverage();
  if (is_recording(options) && includes_rank(options, process::rank())) destination->note_start();
}

bool Session::is_in_enabling_process() const {
  return forks_ == process::forks && !options.is_inherited;
}

void Session::add_to_coverage(const Coverage& more, bool stops_recording) {
  const std::lock_guard lock(process::mutex());
  const size_t losses_before = coverage_.losses().size();
  coverage_.add(more);
  if (!options.spool.empty() && !is_in_enabling_process() &&
      coverage_.losses().size() != losses_before) {
    rules::add_to_spool(options.spool, /*is_certain=*/false, more.incomplete().value_or(""));
  }
  if (!recording_ || opened_by_pid_ != process::pid()) return;
  try {
    recording_->add_to_manifest({.coverage = coverage_, .has_stopped = stops_recording});
  } catch (const std::system_error& failure) {
    report_later("the recording could not be marked as incomplete", failure.what());
  }
}

Coverage Session::coverage() const {
  const std::lock_guard lock(process::mutex());
  return coverage_;
}

void Session::note_stop(std::string_view what, std::string_view reason, bool stops_recording) {
  Coverage stop;
  stop.lose(fmt::format("{} stopped before the program did ({}): mend that, and run it again", what,
                        first_line(reason)));
  add_to_coverage(stop, stops_recording);
}

void Session::note_hidden_op() {
  if (has_hidden_ops_.exchange(true)) return;
  Coverage hidden;
  hidden.skip("no_trace hid some ops");
  add_to_coverage(hidden);
}

bool Session::drop_row(size_t row, std::string_view reason) {
  const uint64_t bit = uint64_t{1} << row;
  const uint64_t failed_before = failed_rows_.fetch_or(bit);
  if (std::cmp_equal(std::popcount(failed_before | bit), plan->consumers.size())) return false;
  if ((failed_before & bit) != 0) return true;
  const std::string_view title = consumer_table()[plan->consumers[row]].title;
  report_later(fmt::format("the {} stopped, but the rest goes on: {}", title, first_line(reason)));
  note_stop(fmt::format("the {}", title), reason, /*stops_recording=*/title == kRecordingTitle);
  return true;
}

bool Session::may_idle() const {
  if (!options.rank.empty() && !includes_rank(options, process::rank())) return true;
  const int64_t step = steps->current();
  return (step > step_range.last && !steps->may_restart()) ||
         (step < step_range.first && steps->counts_without_ops());
}

std::vector<Session::Receiver> Session::open(const ThreadId& thread) {
  if (opened_by_pid_ != thread.pid) {
    if (const DispatchHooks* hooks = dispatch_hooks; dumps && hooks != nullptr)
      store_ = process::leaked_by_children(hooks->make_dump_store());
    Opening opening{options,
                    needs.details,
                    *destination,
                    globs,
                    prints_to_descriptor_,
                    is_in_enabling_process(),
                    ignored_,
                    dumps,
                    store_};
    std::vector<OpenRow> rows(plan->consumers.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      const ConsumerRow& row = consumer_table()[plan->consumers[i]];
      with_row(i, [&] { rows[i] = {row.open(opening), row.is_filtered}; });
    }
    rows_ = std::move(rows);
    recording_ = opening.recording;
    opened_by_pid_ = thread.pid;
    add_to_coverage({});
  } else if (opened_for_rank_ != thread.rank) {
    Destination::follow_rank();  // the program has set RANK itself
  }
  opened_for_rank_ = thread.rank;
  std::vector<Receiver> receivers;
  for (size_t i = 0; i < rows_.size(); ++i) {
    with_row(i, [&, &row = rows_[i]] {
      const std::shared_ptr<Consumer> consumer = row.consumer_for(thread);
      std::erase_if(row.consumers, [](const auto& other) { return other.expired(); });
      const bool is_shared = !row.consumers.empty() && row.consumers.back().lock() == consumer;
      if (!is_shared) row.consumers.push_back(consumer);
      receivers.push_back({consumer, row.is_filtered, i});
    });
  }
  return receivers;
}

std::vector<Session::Receiver> Session::consumers() const {
  std::vector<Receiver> all;
  const std::lock_guard lock(process::mutex());
  for (size_t i = 0; i < rows_.size() && opened_by_pid_ == process::pid(); ++i) {
    for (const auto& maybe : rows_[i].consumers) {
      if (auto consumer = maybe.lock())
        all.push_back({std::move(consumer), rows_[i].is_filtered, i});
    }
  }
  return all;
}

void Session::start_afresh() {
  for (const Receiver& each : consumers())
    with_row(each.row, [&] { each.consumer->start_afresh(); });
}

void Session::flush() {
  for (const Receiver& each : consumers()) with_row(each.row, [&] { each.consumer->flush(); });
  std::unique_lock lock(process::mutex());
  DumpStore* store = opened_by_pid_ == process::pid() ? store_.get() : nullptr;
  lock.unlock();
  if (store != nullptr) store->tidy();
}

void Session::note_exception(ExceptionEvent exception) {
  exception.raising.thread = named_thread();
  exception.raising.time_ns = now_ns();
  for (std::optional<Call>* call : {&exception.forward, &exception.overwriter}) {
    if (!*call) continue;
    ThreadId& thread = (*call)->thread;
    std::tie(thread.pid, thread.rank) = std::pair(process::pid(), process::rank());
    (*call)->where = (*call)->where.seen_from(exception.raising.where);
  }
  std::unique_lock lock(process::mutex());
  const bool is_fatal = exception.reach == ExceptionEvent::Reach::Process ||
                        exception.reach == ExceptionEvent::Reach::Block;
  // Another rank's first op may have removed the marker.
  const bool is_expected = is_recording(options) && !process::is_helper() &&
                           includes_rank(options, process::rank()) &&
                           (destination->awaits_first_op() || process::rank() != process::kNoRank);
  const std::vector<Receiver> receivers = is_fatal && is_expected
                                              ? open(exception.raising.thread)
                                              : receivers_of(exception.raising.thread);
  lock.unlock();
  for (const Receiver& each : receivers)
    with_row(each.row, [&] { each.consumer->note_exception(exception); });
}

void Session::note_live_storages(std::span<const std::shared_ptr<Session>> others) {
  // If ops have run unseen, a tensor that is gone may have affected their results.
  if (!needs.details.stats.sketch || is_idle || !signal.on()) return;
  std::vector<uint64_t> alive;
  {
    const std::lock_guard lock(process::mutex());
    if (!storages || !std::exchange(storages->has_news, false)) return;
    for (const auto& session : others) {
      if (session->destination == destination && session->storages)
        session->storages->add_living_to(alive);
    }
  }
  std::ranges::sort(alive);
  alive.erase(std::ranges::unique(alive).begin(), alive.end());
  bool is_taken = false;
  const auto offer = [&](const std::vector<Receiver>& receivers) {
    for (const Receiver& each : receivers)
      with_row(each.row, [&] { is_taken = is_taken || each.consumer->take_live_storages(alive); });
  };
  offer(consumers());
  if (!is_taken) offer(receivers_of(named_thread()));
}

std::vector<Session::Receiver> Session::receivers_of(const ThreadId& thread) {
  const std::lock_guard lock(process::mutex());
  return failed || opened_by_pid_ != process::pid() ? std::vector<Receiver>() : open(thread);
}

std::vector<std::string> Session::unmatched_ranks() const {
  if (options.rank.empty()) return {};
  const process::Membership job = process::membership();
  // A launcher cannot know how many ranks its children make.
  const bool may_be_launcher = !job.joined && childrens_work() != childrens_work_before_;
  if (job.rank > 0 || may_be_launcher || (job.ranks == 0 && destination->is_inherited())) return {};
  const auto beyond =
      std::ranges::find_if(options.rank, [&](int rank) { return rank >= std::max(job.ranks, 1); });
  if (beyond == options.rank.end()) return {};
  return {fmt::format("rank={} matched nothing: {}", *beyond,
                      job.ranks == 0 ? "this process is not one of several, so it counts as rank 0"
                                     : fmt::format("the job has {} ranks", job.ranks))};
}

void Session::report_unmatched() const {
  // A worker is not expected to run what its parent does.
  if (failed || process::is_helper()) return;
  std::vector<std::string> complaints = globs.complaints("among the ops that this process ran");
  std::ranges::move(unmatched_ranks(), std::back_inserter(complaints));
  std::unique_lock lock(process::mutex());
  const bool has_traced = opened_by_pid_ != 0;
  lock.unlock();
  // Each request or test has a session of its own, and cannot be expected to have every finding.
  const bool is_whole_run =
      plan->has_rules && has_traced && !options.this_thread && options.spool.empty();
  for (const std::string& value : options.ignore) {
    if (is_whole_run && !ignored_->has_matched(value))
      complaints.push_back(rules::IgnoreList::complaint_about(value));
  }
  const bool traced_nothing = !has_traced && includes_rank(options, process::rank());
  if (!options.steps.empty() && steps->counting() == Counting::Unknown) {
    if (passed_over_steps || has_traced) {
      complaints.push_back(fmt::format("steps={} {}: {}", options.steps,
                                       passed_over_steps ? "matched nothing" : "left nothing out",
                                       kUnknownStepsAdvice));
    }
  } else if (!options.steps.empty() && traced_nothing && signal.on() &&
             (passed_over_steps || steps->current() > 0)) {
    complaints.push_back(fmt::format(
        "steps={} matched nothing among the ops that this process ran; steps count from 0",
        options.steps));
  }
  for (const std::string& complaint : complaints) {
    if (is_first_time(complaint)) report(complaint);
  }
}

}  // namespace simple_trace
