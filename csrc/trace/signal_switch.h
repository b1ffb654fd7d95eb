#pragma once

#include <cstdint>

namespace simple_trace {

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
