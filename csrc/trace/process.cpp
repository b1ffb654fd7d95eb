#include "trace/process.h"

#include <pthread.h>

#include <cstdlib>
#include <new>
#include <optional>

#include "trace/spelling.h"

namespace simple_trace::process {
namespace {

std::recursive_mutex shared_state_mutex;
std::atomic<int> given_rank{kNoRank};

void restart_in_child() {
  // The child's thread has a new id, so it does not own the lock that it inherited.
  new (&shared_state_mutex) std::recursive_mutex;
  ++forks;
  ++generation;
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { shared_state_mutex.lock(); }, [] { shared_state_mutex.unlock(); }, restart_in_child);

std::optional<int64_t> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? parse_integer(text) : std::nullopt;
}

}  // namespace

std::atomic<uint64_t> generation{1};
std::atomic<uint32_t> forks{0};

std::recursive_mutex& mutex() {
  return shared_state_mutex;
}

int rank() {
  if (given_rank != kNoRank) return given_rank;
  if (number_in("WORLD_SIZE").value_or(1) <= 1) return kNoRank;
  return static_cast<int>(number_in("RANK").value_or(kNoRank));
}

void set_rank(int rank) {
  if (given_rank.exchange(rank) != rank) ++generation;
}

}  // namespace simple_trace::process
