#include "session/session.h"

#include <spdlog/fmt/fmt.h>
#include <sys/resource.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "base/clock.h"
#include "base/console.h"
#include "base/lasting.h"
#include "base/line_writer.h"
#include "base/messages.h"
#include "session/consumers.h"
#include "session/destination.h"
#include "session/filter.h"
#include "session/hooks.h"
#include "session/options.h"

namespace simple_trace {
namespace {

std::atomic<uint64_t> sessions_made{0};

std::shared_ptr<Destination> destination_of(const Options& options) {
  trust_redirections();
  const std::lock_guard lock(process::mutex());
  return Destination::named(options.output);
}

uint64_t mark_of_this_thread() {
  const Capture* hooks = capture;
  return hooks != nullptr ? hooks->mark_thread() : 0;
}

// This number grows whenever a child process ends, which shows that the process had children.
int64_t childrens_work() {
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  return usage.ru_minflt;
}

// Without this, a guard around each request would repeat the same complaint every time.
bool is_news(const std::string& complaint) {
  constexpr size_t kMostComplaints = 100;
  const std::lock_guard lock(process::mutex());
  auto& said = lasting([] { return std::set<std::string>(); });
  return said.size() < kMostComplaints && said.insert(complaint).second;
}

}  // namespace

Session::Session(const Settings& given)
    : id(++sessions_made),
      options(normalised(given)),
      needs(needs_of(options)),
      destination(destination_of(options)),
      thread_mark(options.this_thread ? mark_of_this_thread() : 0),
      signal(parse_signal(options.signal)),
      step_range(parse_steps(options.steps)),
      needs_where(needs.details.where || needs.explanations || !options.module.empty() ||
                  !options.phase.empty() || !options.steps.empty()),
      steps(destination->console() || options.collects ? std::make_shared<Steps>()
                                                       : destination->steps),
      globs(options),
      childrens_work_before_(childrens_work()) {
  // Ask now, because Python cannot be called under the lock that open() needs.
  const auto console = needs.waits_for_devices ? destination->console() : std::nullopt;
  prints_to_descriptor_ = console && prints_to_descriptor(*console);
}

bool Session::may_rest() const {
  if (!includes_rank(options, process::rank())) return true;
  const int64_t step = steps->current();
  return (step > step_range.last && !steps->may_restart()) ||
         (step < step_range.first && steps->counts_without_ops());
}

std::vector<Session::Receiver> Session::open(const ThreadId& thread) {
  if (opened_by_pid_ != thread.pid) {
    Opening opening{options, needs.details, *destination, prints_to_descriptor_,
                    forks_ == process::forks};
    std::vector<OpenRow> rows;
    for (const ConsumerRow& row : consumer_table()) {
      if (row.needs(options)) rows.push_back({row.open(opening), row.is_filtered});
    }
    rows_ = std::move(rows);
    opened_by_pid_ = thread.pid;
  } else if (opened_for_rank_ != thread.rank) {
    Destination::follow_rank();  // the program has set RANK itself
  }
  opened_for_rank_ = thread.rank;
  std::vector<Receiver> receivers;
  for (OpenRow& row : rows_) {
    const std::shared_ptr<Consumer> consumer = row.consumer_for(thread);
    std::erase_if(row.consumers, [](const auto& other) { return other.expired(); });
    const bool is_shared = !row.consumers.empty() && row.consumers.back().lock() == consumer;
    if (!is_shared) row.consumers.push_back(consumer);
    receivers.push_back({consumer, row.is_filtered});
  }
  return receivers;
}

std::vector<std::shared_ptr<Consumer>> Session::consumers() const {
  std::vector<std::shared_ptr<Consumer>> all;
  const std::lock_guard lock(process::mutex());
  if (failed || opened_by_pid_ != getpid()) return all;
  for (const OpenRow& row : rows_) {
    for (const auto& maybe : row.consumers) {
      if (auto consumer = maybe.lock()) all.push_back(std::move(consumer));
    }
  }
  return all;
}

void Session::flush() {
  for (const auto& consumer : consumers()) consumer->flush();
}

void Session::note_ending(Ending ending) {
  ending.raising.thread = {getpid(), gettid(), process::rank()};
  ending.raising.time_ns = now_ns();
  for (std::optional<Call>* call : {&ending.forward, &ending.overwriter}) {
    if (!*call) continue;
    (*call)->thread = {getpid(), (*call)->thread.tid, process::rank()};
    (*call)->where = (*call)->where.seen_from(ending.raising.where);
  }
  for (const Receiver& receiver : receivers_of(ending.raising.thread))
    receiver.consumer->note_ending(ending);
}

void Session::note_survivors() {
  const Capture* hooks = capture;
  // If ops have run unseen, a tensor that is gone may have left its mark on them.
  if (!needs.survivors || hooks == nullptr || resting || !signal.on()) return;
  const auto storages = hooks->take_survivors(id);
  if (!storages) return;
  for (const auto& consumer : consumers()) {
    if (consumer->take_survivors(*storages)) return;
  }
  for (const Receiver& receiver : receivers_of({getpid(), gettid(), process::rank()}))
    receiver.consumer->take_survivors(*storages);
}

std::vector<Session::Receiver> Session::receivers_of(const ThreadId& thread) {
  const std::lock_guard lock(process::mutex());
  return failed || opened_by_pid_ != getpid() ? std::vector<Receiver>() : open(thread);
}

std::vector<std::string> Session::unmatched_ranks() const {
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
  if (failed || (process::is_worker() && !process::membership().joined)) return;
  std::vector<std::string> complaints = globs.complaints("among the ops that this process ran");
  std::ranges::move(unmatched_ranks(), std::back_inserter(complaints));
  std::unique_lock lock(process::mutex());
  const bool traced_nothing = opened_by_pid_ == 0 && includes_rank(options, process::rank());
  lock.unlock();
  if (!options.steps.empty() && traced_nothing && signal.on() &&
      (passed_over_steps || steps->current() > 0)) {
    complaints.push_back(fmt::format(
        "steps={} matched nothing among the ops that this process ran; steps count from 0",
        options.steps));
  }
  for (const std::string& complaint : complaints) {
    if (is_news(complaint)) report(complaint);
  }
}

}  // namespace simple_trace
