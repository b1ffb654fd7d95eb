#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <vector>

#include "recording/read/in_order.h"
#include "recording/read/reader.h"

namespace simple_trace::recording {

// Yields a recording's calls, each with its outcome and its tensors' ids, in the order they began.
class CallsInOrder {
 public:
  explicit CallsInOrder(Reader& reader) : calls_(reader, kMostValuesHeld, &ids_) {}

  std::optional<WholeCall> next();

 private:
  static constexpr size_t kMostValuesHeld = 500'000;
  static size_t fill(WholeCall& whole, const ReadEvent& end);

  TensorIds ids_;
  InOrder<WholeCall, fill> calls_;
};

struct Excerpt {
  WholeCall whole;
  std::optional<Call> outermost;  // what the program called, if that is another op
};

// Throws Refusal if the call is not in the recording.
Excerpt read_excerpt(const std::filesystem::path& path, const CallId& id);

// A call, and the top-level calls next to it on its thread with all that they enclose.
struct Neighbourhood {
  CallId call;
  std::vector<uint64_t> enclosing;  // outermost first, and ending with the call itself
  uint64_t first = 0;
  uint64_t end = UINT64_MAX;

  // `index` is spelt as reports print it. Empty if the recording has no such call.
  static std::optional<Neighbourhood> find(const std::filesystem::path& path,
                                           std::string_view index);

  [[nodiscard]] bool contains(const Call& other) const {
    return other.thread == call.thread && other.index >= first && other.index < end;
  }
  // Whether it is the call, or encloses it.
  [[nodiscard]] bool leads_to(const Call& other) const {
    return other.thread == call.thread && std::ranges::binary_search(enclosing, other.index);
  }
  [[nodiscard]] bool is_followed_by(const Call& other) const {
    return other.thread == call.thread && other.index >= end;
  }
};

}  // namespace simple_trace::recording
