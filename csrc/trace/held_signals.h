#pragma once

#include <pthread.h>

#include <csignal>
#include <ctime>

namespace simple_trace {

// While it lives, a closed pipe or a file size limit fails this thread's write instead of killing
// the program.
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

}  // namespace simple_trace
