#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "recording/read/reader.h"

namespace simple_trace::recording {

// Yields a recording's calls, each with its outcome, in the order they began. To bound memory, a
// call that stays open while very many later ones end is yielded after them.
class CallsInOrder {
 public:
  explicit CallsInOrder(Reader& reader) : reader_(reader) {}

  std::optional<WholeCall> next();

 private:
  Reader& reader_;
  uint64_t begun_ = 0;
  std::unordered_map<uint32_t, std::vector<uint64_t>> open_by_stream_;
  std::map<uint64_t, WholeCall> ended_;
  size_t held_values_ = 0;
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
