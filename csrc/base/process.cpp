#include "base/process.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <new>
#include <optional>

#include "base/text.h"

namespace simple_trace::process {
namespace {

std::recursive_mutex shared_state_mutex;
std::optional<Membership> in_process_group;
std::atomic<bool> started_as_worker{false};
std::atomic<int32_t> known_pid{0};
// A fork handler may not allocate, so deeper forks all share the last number.
std::array<uint32_t, 8> children_at_each_depth{};

void prepare_fork() {
  shared_state_mutex.lock();
  if (forks < children_at_each_depth.size()) ++children_at_each_depth[forks];
}

void restart_in_child() {
  // The child's thread has a new id, so it does not own the lock that it inherited.
  new (&shared_state_mutex) std::recursive_mutex;
  if (in_process_group) in_process_group->joined = false;
  known_pid = 0;
  ++forks;
  ++generation;
}

[[maybe_unused]] const int fork_handlers =
    pthread_atfork(prepare_fork, [] { shared_state_mutex.unlock(); }, restart_in_child);

std::optional<int64_t> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? parse_integer(text) : std::nullopt;
}

// Innermost launcher first, since srun may start mpirun, and either may start torchrun.
constexpr std::pair<const char*, const char*> kRankVariables[] = {
    {"RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    {"SLURM_PROCID", "SLURM_NTASKS"}};

// The script that sbatch runs, and salloc's shell, are task 0 of a job that may have many, but they
// run alone. Slurm gives them no step, or one of its reserved numbers.
bool is_slurm_script() {
  constexpr int64_t kFirstReservedStep = 0xfffffff0;
  const auto step =
      number_in("SLURM_STEP_ID") ? number_in("SLURM_STEP_ID") : number_in("SLURM_STEPID");
  if (step) return *step < 0 || *step >= kFirstReservedStep;
  return number_in("SLURM_PROCID") == 0 && !number_in("SLURM_STEP_NUM_TASKS");
}

Membership membership_from_launcher() {
  for (const auto& [rank_variable, size_variable] : kRankVariables) {
    const auto rank = number_in(rank_variable);
    const auto ranks = rank ? number_in(size_variable) : std::nullopt;
    if (!rank || !ranks) continue;
    const bool is_one_of_several =
        *rank >= 0 && *ranks > 1 && std::max(*rank, *ranks) <= INT32_MAX &&
        !(std::string_view(rank_variable).starts_with("SLURM") && is_slurm_script());
    if (!is_one_of_several) return {};
    return {static_cast<int>(*rank), static_cast<int>(*ranks)};
  }
  return {};
}

uint64_t signature_of(std::initializer_list<const char*> variables) {
  std::string all;
  for (const char* variable : variables) {
    const char* value = std::getenv(variable);
    all.append(value != nullptr ? value : "").push_back('\n');
  }
  return XXH3_64bits(all.data(), all.size());
}

}  // namespace

std::atomic<uint64_t> generation{1};
std::atomic<uint32_t> forks{0};

std::recursive_mutex& mutex() {
  return shared_state_mutex;
}

std::string fork_numbers() {
  std::string numbers;
  for (size_t depth = 0; depth < std::min<size_t>(forks, children_at_each_depth.size()); ++depth)
    numbers += (depth > 0 ? "." : "") + std::to_string(children_at_each_depth[depth]);
  return numbers;
}

int32_t tid() {
  return static_cast<int32_t>(syscall(SYS_gettid));
}

int32_t pid() {
  return known_pid != 0 ? known_pid.load() : known_pid = getpid();
}

Membership membership() {
  const std::lock_guard lock(mutex());
  return in_process_group ? *in_process_group : membership_from_launcher();
}

void join(int rank, int ranks) {
  const std::lock_guard lock(mutex());
  in_process_group = {rank, ranks, true};
  ++generation;
}

int rank_from_launcher() {
  return membership_from_launcher().rank;
}

uint64_t launch_signature() {
  return signature_of({"SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "MASTER_PORT"});
}

uint64_t task_signature() {
  return signature_of({"RANK", "LOCAL_RANK", "TORCHELASTIC_RESTART_COUNT"});
}

bool is_worker() {
  return forks > 0 || started_as_worker;
}

void note_is_worker() {
  started_as_worker = true;
}

}  // namespace simple_trace::process
