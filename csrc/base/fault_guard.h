#pragma once

#include <csignal>
#include <cstdint>
#include <initializer_list>
#include <memory>

namespace simple_trace {

enum class FaultWatcher : uint8_t { Recordings, Messages, kCount };
// From now on `tell` is called in the signal handler, with each segfault, abort or similar signal
// that is not the tracer's own. Call this again now and then, since handlers can be replaced.
void watch_faults(FaultWatcher watcher, void (*tell)(int signal, bool is_fatal));

// Lets one thread touch memory that may no longer be there, such as the pages of a mapped file that
// has been cut. Any other fault goes on to the handler that the program had set.
class FaultGuard {
 public:
  // Puts the tracer's handler in front of whichever the program has set since the last time. It
  // costs a few system calls. Throws std::runtime_error if the thread cannot be protected.
  void arm(std::initializer_list<int> signals);

  // Returns false if `access` faulted. It is abandoned at that point, so it must own nothing that
  // needs destroying.
  template <class Access>
  [[nodiscard]] bool run(const Access& access) const {
    return run([](const void* erased) { (*static_cast<const Access*>(erased))(); }, &access);
  }
  // If so, even a GuardedMapping may be touched only inside run().
  [[nodiscard]] bool is_blocked() const { return blocked_; }

 private:
  bool run(void (*access)(const void*), const void* argument) const;

  bool blocked_ = false;  // the kernel kills a thread that faults with the signal blocked
};

// Owns a writable mapping. If a thread that has armed a FaultGuard gets a bus error in it, all of
// it is replaced with zeros and the access goes on. Unlike run(), that costs an access nothing.
struct MappedRange;
struct Unmap {
  void operator()(MappedRange* range) const;
};
using GuardedMapping = std::unique_ptr<MappedRange, Unmap>;
GuardedMapping guard_mapping(void* start, size_t bytes);

// Runs `read`, under a guard if its memory may have been unmapped. Returns false if it faulted.
template <class Read>
[[nodiscard]] bool try_reading(bool may_be_gone, const Read& read) {
  if (!may_be_gone) {
    read();
    return true;
  }
  FaultGuard guard;
  guard.arm({SIGBUS, SIGSEGV});
  return guard.run(read);
}

}  // namespace simple_trace
