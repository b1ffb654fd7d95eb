#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "event/call.h"
#include "session/session.h"

namespace simple_trace {

// While it lives, it tells one thread's consumers if the process crashes during one of its calls.
class CrashWatch {
 public:
  CrashWatch(std::span<const Session::Receiver> receivers, int32_t tid);
  ~CrashWatch();

  void begin(const Call& call);
  void end();

 private:
  static void on_fault(int signal, bool is_fatal);

  std::span<const Session::Receiver> receivers_;
  int32_t tid_;
  uint32_t forks_ = process::forks;
  std::vector<const Call*> open_;
  // The handler may run on another thread, so it reads only these.
  std::atomic<const Call*> innermost_{nullptr};
  std::atomic<const Call*> outermost_{nullptr};
  std::atomic<CrashWatch*> older_{nullptr};
  std::atomic<bool> was_told_{false};  // handlers that call each other bring a signal here again
};

}  // namespace simple_trace
