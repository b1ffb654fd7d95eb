#pragma once

#include <cstdint>
#include <stdexcept>

#include "trace/event.h"

namespace simple_trace::recording {

// A file that is no recording, or is past the reader's limits.
struct Refusal : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Each CallInto is matched by one event of another kind, innermost first within its stream.
struct ReadEvent {
  enum class Kind : uint8_t {
    CallInto,
    StepOut,
    Unfinished,  // the recording ends inside the call
    Lost,        // its step-out was in a block that is gone
  };

  Kind kind = Kind::CallInto;
  const Call* call = nullptr;  // valid until the next event is read
  uint32_t stream = 0;         // small and dense
  int64_t time_ns = 0;
};

struct ReadOptions {
  // Whether an op's arguments and results are wanted; null for every op. Those of a call that
  // raised or is unfinished come regardless, with its last event.
  bool (*wants_values)(const Op& op) = nullptr;
  // Reads only enough of each stream to see how it ends.
  bool only_ends = false;
};

}  // namespace simple_trace::recording
