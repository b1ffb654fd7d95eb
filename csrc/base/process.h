#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/leaked_singleton.h"

// Who this process is, which changes at a fork and when it joins a distributed job.
namespace simple_trace::process {

inline constexpr int kNoRank = -1;

// Guards all of the tracer's shared state, none of which is touched for an ordinary op. It is held
// across fork(), so a child finds that state whole. Never call into Python while holding it.
std::recursive_mutex& mutex();

// Changes whenever threads must look at the shared state again.
extern std::atomic<uint64_t> generation;

// How many forks lie between the process that loaded the tracer and this one.
extern std::atomic<uint32_t> forks;

// A forked child will not destroy it, since another thread may have been changing it at the fork.
template <class Thing>
std::shared_ptr<Thing> leaked_by_children(std::unique_ptr<Thing> thing) {
  return {thing.release(), [made_after = forks.load()](const Thing* done) {
            if (made_after == forks) delete done;
          }};
}

// Like leaked_singleton(), but a forked child gets a new value. Use it under mutex().
template <class Make>
auto& per_process(Make make) {
  auto& by_forks = leaked_singleton([] { return std::map<uint32_t, decltype(make())>(); });
  return by_forks.try_emplace(forks.load(), make()).first->second;
}

// Where those forks came among their parents' forks: "2.1" is the first child of a second child.
std::string fork_numbers();

// The same as getpid(), without a system call.
int32_t pid();
// The same as gettid(), which glibc has only from 2.30 on.
int32_t tid();

// The process's rank in a job, as given to join() or else by its launcher's environment variables.
struct Membership {
  int rank = kNoRank;
  int ranks = 0;
  bool joined = false;  // this very process is in a process group
};
Membership membership();
inline int rank() {
  return membership().rank;
}
void join(int rank, int ranks);
// The rank in the launcher's variables, which may differ from the rank in a process group.
int rank_from_launcher();

// The same for all the ranks that a launcher starts together.
uint64_t launch_signature();
// Changes from a launcher to its tasks, but not from a task to its subprocesses.
uint64_t task_signature();

// Whether it was forked, or started by Python's multiprocessing, to work for its parent.
bool is_worker();
void note_is_worker();
// A worker that is not a rank, such as a DataLoader's.
inline bool is_helper() {
  return is_worker() && !membership().joined;
}

}  // namespace simple_trace::process
