#include "capture/thread_pool.h"

#include <dlfcn.h>

#include <utility>

#include "session/thread_state.h"

namespace simple_trace::capture {

void stop_thread_pool() {
  constexpr int kSoftPause = 1;
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr || !std::exchange(thread->used_thread_pool, false)) return;
  // Found through torch's own dependencies, which Python loads privately.
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (torch == nullptr) return;
  if (void* pause = dlsym(torch, "omp_pause_resource_all")) {
    reinterpret_cast<int (*)(int)>(pause)(kSoftPause);
  }
  dlclose(torch);
}

}  // namespace simple_trace::capture
