#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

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

// The rank in a job of several processes: as set_rank() gave it, or else from RANK and WORLD_SIZE.
int rank();
void set_rank(int rank);

}  // namespace simple_trace::process
