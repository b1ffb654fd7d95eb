#include "base/fault_guard.h"

#include <pthread.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csetjmp>
#include <stdexcept>
#include <utility>

#ifdef __x86_64__
#include <fpu_control.h>
#include <xmmintrin.h>
#endif

#include "base/leaked_singleton.h"

namespace simple_trace {

// These are used again but never freed, so that the signal handler can go through them at any time.
struct MappedRange {
  std::atomic<bool> is_taken{true};
  std::atomic<size_t> bytes{0};
  std::atomic<char*> start{nullptr};
  MappedRange* older = nullptr;
};

namespace {

std::atomic<MappedRange*> newest_range{nullptr};

bool replace_with_zeros(const void* address) {
  for (const MappedRange* range = newest_range; range != nullptr; range = range->older) {
    char* const start = range->start;
    const size_t bytes = range->bytes;
    const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start);
    if (start == nullptr || offset >= bytes || range->start != start) continue;
    return mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1,
                0) != MAP_FAILED;
  }
  return false;
}

using Handler = void (*)(int, siginfo_t*, void*);

// When the program sets a handler, that one may remember ours, and we then install ours in front
// again. Each installation uses a different function, so that a fault passes down the chain and
// cannot loop.
constexpr size_t kMaxLayers = 32;
std::array<struct sigaction, kMaxLayers> below_layer{};
std::array<std::atomic<bool>, kMaxLayers> layer_is_ready{};
std::atomic<size_t> layers_taken{0};
std::array<std::atomic<void (*)(int, bool)>, static_cast<size_t>(FaultWatcher::kCount)>
    fault_watchers{};

// Where a thread goes on after a fault.
struct RecoveryPoint {
  sigjmp_buf* volatile jump = nullptr;
  bool is_registered = false;
};

// The key of the calling thread's RecoveryPoint. A thread_local of a loaded library may allocate
// when it is first read, which a signal handler must not do.
pthread_key_t recovery_key() {
  return leaked_singleton([] {
    pthread_key_t made{};
    if (pthread_key_create(&made, nullptr) != 0) throw std::runtime_error("no thread key is left");
    return made;
  });
}

// Returning from the handler would do this, but jumping out of it does not.
void restore_thread(const ucontext_t& context) {
#ifdef __x86_64__
  if (const auto* registers = context.uc_mcontext.fpregs) {
    _mm_setcsr(registers->mxcsr);  // it holds torch.set_flush_denormal()
    _FPU_SETCW(registers->cwd);
  }
#endif
  pthread_sigmask(SIG_SETMASK, &context.uc_sigmask, nullptr);
}

void pass_down(const struct sigaction& below, int signal, siginfo_t* info, void* context) {
  const bool was_sent = info->si_code <= 0;
  if (below.sa_handler == SIG_IGN && was_sent) return;
  const bool is_handled = below.sa_handler != SIG_DFL && below.sa_handler != SIG_IGN;
  const int error = errno;
  for (const auto& watcher : fault_watchers) {
    if (const auto tell = watcher.load()) tell(signal, !is_handled);
  }
  errno = error;
  if (!is_handled || (below.sa_flags & SA_RESETHAND) != 0) (void)std::signal(signal, SIG_DFL);
  if (!is_handled) {
    if (was_sent) (void)raise(signal);  // a real fault happens again by itself
  } else if ((below.sa_flags & SA_SIGINFO) != 0) {
    below.sa_sigaction(signal, info, context);
  } else {
    below.sa_handler(signal);
  }
}

template <size_t Layer>
void on_fault(int signal, siginfo_t* info, void* context) {
  if (signal == SIGBUS && info->si_code > 0 && replace_with_zeros(info->si_addr)) return;
  const auto* point = static_cast<const RecoveryPoint*>(pthread_getspecific(recovery_key()));
  sigjmp_buf* jump = point != nullptr ? point->jump : nullptr;
  if (jump == nullptr || info->si_code <= 0)
    return pass_down(below_layer[Layer], signal, info, context);
  restore_thread(*static_cast<const ucontext_t*>(context));
  siglongjmp(*jump, 1);
}

constexpr auto kLayers = []<size_t... Layer>(std::index_sequence<Layer...>) {
  return std::array<Handler, kMaxLayers>{on_fault<Layer>...};
}(std::make_index_sequence<kMaxLayers>());

Handler layer_above(const struct sigaction& below) {
  for (size_t i = 0; i < kMaxLayers; ++i) {
    if (layer_is_ready[i] && below_layer[i].sa_handler == below.sa_handler &&
        below_layer[i].sa_flags == below.sa_flags) {
      return kLayers[i];
    }
  }
  const size_t layer = layers_taken++;
  if (layer >= kMaxLayers)
    throw std::runtime_error("the program has set over 32 different handlers for memory faults");
  below_layer[layer] = below;
  layer_is_ready[layer] = true;
  return kLayers[layer];
}

void go_in_front(int signal) {
  struct sigaction current{};
  sigaction(signal, nullptr, &current);
  while (std::ranges::find(kLayers, current.sa_sigaction) == kLayers.end()) {
    // With the same mask and stack, the handler below runs as it would have.
    struct sigaction ours = current;
    ours.sa_sigaction = layer_above(current);
    ours.sa_flags = (current.sa_flags | SA_SIGINFO) & ~static_cast<int>(SA_RESETHAND);
    const struct sigaction seen = current;
    sigaction(signal, &ours, &current);
    if (current.sa_handler == seen.sa_handler) return;  // or else another thread came between
  }
}

}  // namespace

void watch_faults(FaultWatcher watcher, void (*tell)(int signal, bool is_fatal)) {
  fault_watchers[static_cast<size_t>(watcher)] = tell;
  FaultGuard().arm({SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL});
}

GuardedMapping guard_mapping(void* start, size_t bytes) {
  MappedRange* range = newest_range;
  while (range != nullptr && range->is_taken.exchange(true)) range = range->older;
  if (range == nullptr) {
    range = new MappedRange{.older = newest_range};
    while (!newest_range.compare_exchange_weak(range->older, range)) {
    }
  }
  range->bytes = bytes;
  range->start = static_cast<char*>(start);
  return GuardedMapping(range);
}

void Unmap::operator()(MappedRange* range) const {
  munmap(range->start.exchange(nullptr), range->bytes);
  range->is_taken = false;
}

void FaultGuard::arm(std::initializer_list<int> signals) {
  recovery_key();
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  blocked_ = false;
  for (const int signal : signals) {
    go_in_front(signal);
    blocked_ |= sigismember(&blocked, signal) == 1;
  }
}

bool FaultGuard::run(void (*access)(const void*), const void* argument) const {
  sigset_t before;
  if (blocked_) [[unlikely]] {
    sigset_t faults;
    sigemptyset(&faults);
    sigaddset(&faults, SIGBUS);
    sigaddset(&faults, SIGSEGV);
    pthread_sigmask(SIG_UNBLOCK, &faults, &before);
  }
  static thread_local RecoveryPoint own_point;
  RecoveryPoint* volatile point = &own_point;
  if (!std::exchange(point->is_registered, true)) [[unlikely]]
    pthread_setspecific(recovery_key(), point);
  sigjmp_buf jump;
  volatile bool survived = false;
  if (sigsetjmp(jump, 0) == 0) {
    point->jump = &jump;
    access(argument);
    survived = true;
  }
  point->jump = nullptr;
  if (blocked_) [[unlikely]]
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return survived;
}

}  // namespace simple_trace
