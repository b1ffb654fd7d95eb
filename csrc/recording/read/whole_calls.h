#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "recording/read/in_order.h"
#include "recording/read/reader.h"

namespace simple_trace::recording {

// Yields a recording's calls, each with its outcome, in the order they began.
class CallsInOrder {
 public:
  explicit CallsInOrder(Reader& reader) : calls_(reader, kMostValuesHeld) {}

  std::optional<WholeCall> next();

 private:
  static constexpr size_t kMostValuesHeld = 500'000;
  static size_t fill(WholeCall& whole, const ReadEvent& end);

  InOrder<WholeCall, fill> calls_;
};

// A call in full, and its surroundings on its thread.
struct Excerpt {
  WholeCall whole;
  std::optional<Call> outermost;  // what the program called, if that is another op
  std::vector<WholeCall> around;  // the call, what encloses it, and the nearest top-level calls
};

// One for each id, in their order. One whose call is not in the recording has nothing `around` it.
std::vector<Excerpt> find_excerpts(const std::filesystem::path& path, std::span<const CallId> ids);
// The same, but it throws Refusal if a call is not in the recording.
std::vector<Excerpt> read_excerpts(const std::filesystem::path& path, std::span<const CallId> ids);

}  // namespace simple_trace::recording
