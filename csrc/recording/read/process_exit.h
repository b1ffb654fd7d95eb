#pragma once

#include <cstdint>

#include "event/call.h"
#include "recording/files/runs.h"

namespace simple_trace::recording {

// What became of the process that wrote a recording.
struct ProcessExit {
  enum class Kind : uint8_t {
    Untraced,  // it switched tracing off, or the recording does not say
    Exited,
    Crashed,
    Killed,  // it is gone, and recorded neither an exit nor a signal
    Running,
    Unseen,  // it had not ended, but the file is a copy or comes from another host
  };

  // Ask before reading the calls, so that a process which has ended is known to have left them all.
  static ProcessExit of(const files::WrittenFile& file);

  Kind kind = Kind::Untraced;
  int number = 0;        // the exit status, or the signal
  ThreadId thread{};     // its `tid` is that of the thread that crashed
  int64_t alive_ns = 0;  // when it was last known to be alive, or 0
  bool is_helper = false;

  [[nodiscard]] bool exited_with_error() const { return kind == Kind::Exited && number != 0; }
  [[nodiscard]] bool died() const {
    return exited_with_error() || kind == Kind::Crashed || kind == Kind::Killed;
  }
};

}  // namespace simple_trace::recording
