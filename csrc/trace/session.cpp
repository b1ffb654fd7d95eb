#include "trace/session.h"

#include <algorithm>
#include <mutex>

#include "sinks/line_writer.h"
#include "trace/host.h"
#include "trace/options.h"

namespace simple_trace {
namespace {

Destination& destination_of(const Options& options) {
  const std::lock_guard lock(process::mutex());
  return Destination::named(options.output);
}

uint64_t mark_of_this_thread() {
  const Capture* hooks = capture;
  return hooks != nullptr ? hooks->mark_thread() : 0;
}

}  // namespace

Session::Session(const Options& given)
    : options(normalised(given)),
      details(Details::of(options)),
      destination(destination_of(options)),
      thread_mark(options.this_thread ? mark_of_this_thread() : 0) {
  // Asked now, since Python cannot be called under the lock that open_sink() holds.
  const auto console = destination.console();
  console_descriptor_ = console ? console_descriptor(*console) : -1;
}

bool Session::traces_rank(int rank) const {
  return options.rank.empty() || std::ranges::count(options.rank, std::max(rank, 0)) > 0;
}

std::unique_ptr<Sink> Session::open_sink(const ThreadId& thread) {
  if (!make_sink_ || opened_by_.pid != thread.pid || opened_by_.rank != thread.rank) {
    make_sink_ = open_sinks(options, destination, console_descriptor_, thread.rank);
    opened_by_ = thread;
  }
  return make_sink_(thread);
}

}  // namespace simple_trace
