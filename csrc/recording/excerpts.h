#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "recording/calls_in_order.h"

namespace simple_trace::recording {

struct CallId {
  ThreadId thread;
  uint64_t index = 0;

  static CallId of(const Call& call) { return {call.thread, call.index}; }
  bool operator==(const CallId&) const = default;
};

// A call in full, and its surroundings on its thread.
struct Excerpt {
  WholeCall whole;
  std::optional<Call> outermost;  // what the program called, if that is another op
  std::vector<WholeCall> around;  // the call, what encloses it, and the nearest top-level calls
};

// One for each id, in their order. Throws Refusal if one is not in the recording.
std::vector<Excerpt> read_excerpts(const std::filesystem::path& path, std::span<const CallId> ids);

}  // namespace simple_trace::recording
