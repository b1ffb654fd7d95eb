#include "session/session.h"

#include <spdlog/fmt/fmt.h>
#include <sys/resource.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "analysis/live.h"
#include "base/console.h"
#include "base/line_writer.h"
#include "base/messages.h"
#include "session/filter.h"
#include "session/hooks.h"
#include "session/options.h"

namespace simple_trace {
namespace {

constexpr Details kObserved{.shapes = true, .figures = {}, .where = true, .observed = true};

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

// It grows when a child process has ended.
int64_t childrens_work() {
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  return usage.ru_minflt;
}

// A guard around each request would otherwise say the same each time.
bool is_news(const std::string& complaint) {
  constexpr size_t kMostComplaints = 100;
  const std::lock_guard lock(process::mutex());
  static auto& said = *new std::set<std::string>;
  return said.size() < kMostComplaints && said.insert(complaint).second;
}

}  // namespace

Session::Session(const Options& given, bool observed)
    : id(++sessions_made),
      options(normalised(given)),
      details(observed ? kObserved : Details::of(options)),
      destination(destination_of(options)),
      thread_mark(options.this_thread ? mark_of_this_thread() : 0),
      signal(parse_signal(options.signal)),
      step_range(parse_steps(options.steps)),
      needs_where(details.where || !options.module.empty() || !options.phase.empty() ||
                  !options.steps.empty()),
      steps(destination->console() ? std::make_shared<Steps>() : destination->steps),
      globs(options),
      childrens_work_before_(childrens_work()) {
  // Asked now, since Python cannot be called under the lock that open() needs.
  const auto console = details.printed ? destination->console() : std::nullopt;
  prints_to_descriptor_ = console && prints_to_descriptor(*console);
}

bool Session::may_rest() const {
  if (!includes_rank(options, process::rank())) return true;
  const int64_t step = steps->current();
  return step > step_range.last || (step < step_range.first && steps->counts_without_ops());
}

Session::Sinks Session::open(const ThreadId& thread) {
  if (opened_by_pid_ != thread.pid) {
    sinks_.clear();
    output_ = open_sinks(options, details, *destination, prints_to_descriptor_);
    opened_by_pid_ = thread.pid;
    if (watches_for_nan(options)) {
      nan_watch_ = std::make_shared<analysis::NanWatch>(
          options.nan == "raise", options.keep.empty() ? nullptr : output_.recording);
      sinks_.push_back(nan_watch_);
    }
  } else if (opened_for_rank_ != thread.rank) {
    Destination::follow_rank();  // the program has set RANK itself
  }
  opened_for_rank_ = thread.rank;
  Sinks sinks{output_.make_sink ? output_.make_sink(thread) : nullptr, nan_watch_};
  std::erase_if(sinks_, [](const auto& other) { return other.expired(); });
  // Before the watch, which may copy the recording.
  sinks_.insert(sinks_.begin(), sinks.output);
  return sinks;
}

void Session::flush() {
  std::unique_lock lock(process::mutex());
  if (failed || opened_by_pid_ != getpid()) return;
  const auto sinks = sinks_;
  lock.unlock();
  for (const auto& maybe : sinks) {
    if (const auto sink = maybe.lock()) sink->flush();
  }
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
