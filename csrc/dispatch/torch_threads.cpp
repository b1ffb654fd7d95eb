#include "dispatch/torch_threads.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>
#include <dlfcn.h>
#include <pthread.h>

#include <vector>

#include "trace/process.h"

namespace simple_trace::dispatch {
namespace {

constexpr int64_t kFewestTasksWorthSharing = 4;

thread_local bool used_thread_pool = false;

// GNU OpenMP hangs in a child whose parent had started its pool. The program itself may never have
// started it, so the tracer shuts it down before a fork; it restarts when next needed.
void stop_thread_pool() {
  constexpr int kSoftPause = 1;
  if (!std::exchange(used_thread_pool, false)) return;
  // Found through torch's own dependencies, which Python loads privately.
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (torch == nullptr) return;
  if (void* pause = dlsym(torch, "omp_pause_resource_all")) {
    reinterpret_cast<int (*)(int)>(pause)(kSoftPause);
  }
  dlclose(torch);
}

[[maybe_unused]] const int pool_fork_handler = pthread_atfork(stop_thread_pool, nullptr, nullptr);

}  // namespace

// at::parallel_for is inline OpenMP code, which would tie this library to torch's compiler.
// TensorIterator's loop is compiled into torch, so one runs over a byte for each task.
void run_on_torch_threads(int64_t count, const std::function<void(int64_t)>& task) {
  if (count < kFewestTasksWorthSharing || process::forks > 0) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  used_thread_pool = true;
  std::vector<char> tasks(count);
  const at::Tensor bytes = at::from_blob(tasks.data(), {count}, at::kByte);
  at::TensorIteratorConfig().add_const_input(bytes).build().for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t length, int64_t /*rows*/) {
        for (int64_t i = 0; i < length; ++i) task(data[0] - tasks.data() + i);
      },
      /*grain_size=*/2);
}

}  // namespace simple_trace::dispatch
