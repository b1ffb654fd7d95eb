#include "trace/session.h"

#include <unistd.h>

#include <mutex>

#include "analysis/nan_watch.h"
#include "sinks/line_writer.h"
#include "trace/filter.h"
#include "trace/host.h"
#include "trace/options.h"

namespace simple_trace {
namespace {

constexpr Details kObserved{.shapes = true, .figures = {}, .where = true, .observed = true};

std::atomic<uint64_t> sessions_made{0};

Destination& destination_of(const Options& options) {
  const std::lock_guard lock(process::mutex());
  return Destination::named(options.output);
}

uint64_t mark_of_this_thread() {
  const Capture* hooks = capture;
  return hooks != nullptr ? hooks->mark_thread() : 0;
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
      steps(destination.console() ? std::make_shared<Steps>() : destination.steps) {
  // Asked now, since Python cannot be called under the lock that open() needs.
  const auto console = details.printed ? destination.console() : std::nullopt;
  console_descriptor_ = console ? console_descriptor(*console) : -1;
}

bool Session::may_rest() const {
  if (!includes_rank(options, process::rank())) return true;
  const int64_t step = steps->current();
  return step > step_range.last || (step < step_range.first && steps->counts_without_ops());
}

Session::Sinks Session::open(const ThreadId& thread) {
  const bool new_process = opened_by_.pid != thread.pid;
  if (new_process) sinks_.clear();
  if (new_process || opened_by_.rank != thread.rank) {
    output_ = open_sinks(options, details, destination, console_descriptor_, thread.rank);
    opened_by_ = thread;
    if (watches_for_nan(options)) {
      nan_watch_ = std::make_shared<analysis::NanWatch>(
          options.nan == "raise", options.keep.empty() ? "" : output_.recording);
      sinks_.push_back(nan_watch_);
    }
  }
  Sinks sinks{output_.make_sink ? output_.make_sink(thread) : nullptr, nan_watch_};
  std::erase_if(sinks_, [](const auto& other) { return other.expired(); });
  // Before the watch, which may copy the recording.
  sinks_.insert(sinks_.begin(), sinks.output);
  return sinks;
}

void Session::flush() {
  std::unique_lock lock(process::mutex());
  if (failed || opened_by_.pid != getpid()) return;
  const auto sinks = sinks_;
  lock.unlock();
  for (const auto& maybe : sinks) {
    if (const auto sink = maybe.lock()) sink->flush();
  }
}

}  // namespace simple_trace
