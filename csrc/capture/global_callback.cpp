#include "capture/global_callback.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <system_error>
#include <utility>

#include "base/coverage.h"
#include "base/other_threads.h"
#include "base/process.h"
#include "capture/thread_pool.h"

namespace simple_trace::capture {
namespace {

using namespace std::chrono_literals;

enum class TorchsLock : uint8_t { Usable, InDoubt, Stuck };
std::atomic<TorchsLock> torchs_lock{TorchsLock::Usable};
// Use them under process::mutex().
bool has_changed_callbacks = false;
int registered_callbacks = 0;

// The lock is private to torch, so the only way to try it is to risk a thread.
void try_torchs_lock() {
  constexpr auto kPatience = 2s;
  const auto attempt = [] {
    at::get_record_function_tls_();  // a thread's first call takes the lock
    torchs_lock = TorchsLock::Usable;
  };
  if (finish_on_another_thread(attempt, kPatience)) return;
  if (auto doubt = TorchsLock::InDoubt;
      torchs_lock.compare_exchange_strong(doubt, TorchsLock::Stuck)) {
    lose_in_process(
        "this process was forked while another thread held the lock on torch's callbacks, so its "
        "trace may miss ops; fork before starting threads, or use the 'spawn' start method");
  }
}

void prepare_for_fork() {
  stop_thread_pool();
  process::mutex().lock();
  // A thread allocates under the lock to copy registered callbacks, and fork() blocks allocation.
  // Let those that have just given up Python's interpreter lock to run an op get past that point.
  if (registered_callbacks > 0) let_busy_threads_run(1ms, 50ms);
  // After each change, a thread takes the lock at its next op. This thread does so now, so that
  // ordinary ops in the child never need it.
  if (has_changed_callbacks && callbacks_can_change())
    at::getStepCallbacksUnlessEmpty(at::RecordScope::BUILD_FEATURE);
}

// The child's process::mutex() is a new one, which needs no unlocking.
void doubt_lock_in_child() {
  if (has_changed_callbacks && torchs_lock == TorchsLock::Usable) torchs_lock = TorchsLock::InDoubt;
}

[[maybe_unused]] const int callback_fork_handlers =
    pthread_atfork(prepare_for_fork, [] { process::mutex().unlock(); }, doubt_lock_in_child);

}  // namespace

bool callbacks_can_change() {
  try {
    if (torchs_lock == TorchsLock::InDoubt) try_torchs_lock();
  } catch (const std::system_error&) {
    torchs_lock = TorchsLock::Usable;  // there is no thread to spare, and it nearly always is
  }
  return torchs_lock == TorchsLock::Usable;
}

void GlobalCallback::set(bool on) {
  if (on == (handle_ != at::INVALID_CALLBACK_HANDLE) || !callbacks_can_change()) return;
  has_changed_callbacks = true;
  registered_callbacks += on ? 1 : -1;
  if (on) {
    handle_ = at::addGlobalCallback(callback_);
  } else {
    at::removeCallback(std::exchange(handle_, at::INVALID_CALLBACK_HANDLE));
  }
}

}  // namespace simple_trace::capture
