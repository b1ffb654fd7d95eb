#include "model/job.h"

#include <utility>

namespace simple_trace::model {
namespace {

Rank rank_of(const Process& process) {
  // The last calls of a damaged recording may be among those that are lost.
  Rank rank{.rank = process.rank,
            .exit = process.is_damaged ? recording::ProcessExit{} : process.exit,
            .path = process.path,
            .last = process.last,
            .is_whole = !process.is_damaged && !process.details.intermittent};
  for (const ExceptionEvent& exception : process.exceptions) {
    if (exception.reach != ExceptionEvent::Reach::Process && !rank.exit.exited_with_error())
      continue;
    rank.stopped_ns = exception.raising.time_ns;
    rank.was_interrupted = exception.is_interrupt();
  }
  return rank;
}

}  // namespace

void Job::add(Process process, Coverage& coverage) {
  constexpr size_t kMostWorkersWithErrors = 256;
  extent.add(process.extent);
  longest_training = std::max(longest_training, process.longest_training);
  Groups own = std::exchange(process.groups, {});
  // Of several recordings with one rank, all but the first are of other runs.
  if (!process.exit.is_helper && ranks.try_emplace(process.rank, rank_of(process)).second)
    groups.merge(std::move(own), coverage);
  // A worker's op may have failed for its parent.
  if (!process.exit.is_helper || process.exit.died() || !process.exceptions.empty() ||
      (!process.failures.raised.empty() && workers_with_errors_++ < kMostWorkersWithErrors)) {
    processes.push_back(std::move(process));
  }
}

}  // namespace simple_trace::model
