#include "session/crash_watch.h"

#include <unistd.h>

#include <mutex>

#include "base/fault_guard.h"

namespace simple_trace {
namespace {

// Change the list under process::mutex().
std::atomic<CrashWatch*> newest_watch{nullptr};

}  // namespace

CrashWatch::CrashWatch(std::span<const Session::Receiver> receivers, int32_t tid)
    : receivers_(receivers), tid_(tid) {
  watch_faults(FaultWatcher::Messages, on_fault);
  const std::lock_guard lock(process::mutex());
  older_ = newest_watch.load();
  newest_watch = this;
}

CrashWatch::~CrashWatch() {
  const std::lock_guard lock(process::mutex());
  std::atomic<CrashWatch*>* link = &newest_watch;
  while (*link != this) link = &link->load()->older_;
  *link = older_.load();
}

void CrashWatch::begin(const Call& call) {
  open_.push_back(&call);
  outermost_.store(open_.front(), std::memory_order_release);
  innermost_.store(&call, std::memory_order_release);
}

void CrashWatch::end() {
  open_.pop_back();
  innermost_.store(open_.empty() ? nullptr : open_.back(), std::memory_order_release);
}

void CrashWatch::on_fault(int signal, bool is_fatal) {
  const int32_t tid = process::tid();
  bool runs_ops = false;
  for (CrashWatch* watch = newest_watch; watch != nullptr; watch = watch->older_)
    runs_ops |= watch->tid_ == tid;
  for (CrashWatch* watch = newest_watch; watch != nullptr; watch = watch->older_) {
    const Call* innermost = watch->innermost_;
    if (innermost == nullptr || watch->forks_ != process::forks ||
        (runs_ops && watch->tid_ != tid) || watch->was_told_.exchange(true)) {
      continue;
    }
    const Crash crash{signal, is_fatal, runs_ops, *innermost, *watch->outermost_};
    for (const Session::Receiver& receiver : watch->receivers_)
      receiver.consumer->note_crash(crash);
  }
}

}  // namespace simple_trace
