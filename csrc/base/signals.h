#pragma once

#include <pthread.h>

#include <csignal>
#include <cstdint>
#include <ctime>

namespace simple_trace {

// While this object lives, a closed pipe or a file size limit makes this thread's write fail
// instead of killing the program.
class HeldSignals {
 public:
  HeldSignals() {
    sigemptyset(&held_);
    sigaddset(&held_, SIGPIPE);
    sigaddset(&held_, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &held_, &before_);
  }
  ~HeldSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;

  // Call it after a failed write, to drop the signal that came with the failure.
  void discard() const {
    const timespec now{};
    sigtimedwait(&held_, nullptr, &now);
  }

 private:
  sigset_t held_{};
  sigset_t before_{};
};

// Off at first, and flipped by each delivery of a signal.
class SignalSwitch {
 public:
  // With 0 for `signal` it is always on. Otherwise a handler is installed for good, so that a late
  // signal cannot kill the program; a handler that was there before is still called.
  explicit SignalSwitch(int signal);

  [[nodiscard]] bool on() const;

 private:
  int signal_;
  uint64_t deliveries_before_ = 0;
};

}  // namespace simple_trace
