#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/coverage.h"
#include "event/call.h"
#include "event/consumer.h"
#include "event/gaps.h"
#include "event/tensor_ids.h"

namespace simple_trace::recording {

// A file that is no recording, or is past the reader's limits.
struct Refusal : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Each CallInto is matched by one of the next three kinds, innermost first within its stream.
struct ReadEvent {
  enum class Kind : uint8_t {
    CallInto,
    StepOut,
    Unfinished,     // the recording ends inside the call
    Lost,           // its step-out was in a block that is gone
    TrainingEvent,  // only if ReadOptions asks for it; `call` is its `at`
  };

  Kind kind = Kind::CallInto;
  const Call* call = nullptr;  // valid until the next event is read
  uint32_t stream = 0;         // small and dense
  int64_t time_ns = 0;
  const TrainingEvent* training_event = nullptr;

  [[nodiscard]] bool returned() const { return kind == Kind::StepOut && !call->raised; }
};

inline void number_tensors(const ReadEvent& event, TensorIds& ids) {
  if (event.kind == ReadEvent::Kind::TrainingEvent) return;
  event.kind == ReadEvent::Kind::CallInto ? ids.begin(*event.call) : ids.end(*event.call);
}

// Whether an op's arguments and results are wanted; null for every op. Those of a call that raised
// or is unfinished come regardless, with its last event.
using WantsValues = std::function<bool(const Op& op)>;

struct ReadOptions {
  WantsValues wants_values = nullptr;
  // Reads only enough of each stream to see how it ends.
  bool only_ends = false;
  // May leave out what precedes the top-level call that is or encloses this one.
  std::optional<CallId> from_call = std::nullopt;
  // May leave out the blocks that had been filled by then.
  std::optional<int64_t> from_ns = std::nullopt;
  bool wants_freed = false;  // see Call::freed
  bool wants_live_storages = false;
  bool wants_rows = false;
  bool wants_training_events = false;
  bool wants_memory = false;  // see Call::memory
  // Ends at the first block that is damaged or missing, as if the file were cut there.
  bool ends_at_damage = false;
};

// The storages that were still alive when tracing ended or paused.
struct LiveStorages {
  int64_t time_ns = 0;
  std::vector<uint64_t> storages{};  // in rising order
};

// The definition that a recording's hashes follow. Those of different kinds cannot be compared.
struct HashKind {
  // The hash of so many zeros, unless it would take too long to work out.
  std::optional<uint64_t> (*of_zeros)(int64_t count);

  bool operator==(const HashKind&) const = default;
};

// Reads a recording's events, from all its threads, in the order they happened. Its memory does not
// grow with their number. It throws Refusal for a file it must refuse.
class Reader {
 public:
  static constexpr size_t kMostMerged = 128;

  explicit Reader(const std::filesystem::path& path, const ReadOptions& options = {})
      : Reader(std::vector{path}, options) {}
  // Reads several as one. To bound memory and open files, it merges kMostMerged at a time.
  explicit Reader(const std::vector<std::filesystem::path>& paths, const ReadOptions& options = {});
  ~Reader();

  // Replaces that option. Call it before next().
  void want_values(WantsValues wants);
  // Null at the end.
  const ReadEvent* next();

  // The oldest list that has not been taken, if it was made before that time.
  std::optional<LiveStorages> take_live_storages(int64_t before_ns);

  // The first, if there are several.
  [[nodiscard]] const std::filesystem::path& path() const;
  // When its earliest block begins, if it has any.
  [[nodiscard]] std::optional<int64_t> start_ns() const;
  // When its newest block begins, likewise.
  [[nodiscard]] std::optional<int64_t> newest_block_ns() const;
  // What was recorded.
  [[nodiscard]] const Details& details() const;
  [[nodiscard]] HashKind hash_kind() const;
  // The rank of its newest thread, because a process may join a job after its first ops.
  [[nodiscard]] int rank() const;
  // Whether its start was dropped, by `keep` or to leave room on the disk.
  [[nodiscard]] bool trimmed() const;
  // From 0 to 1.
  [[nodiscard]] double progress() const;
  // These three are about what has been read so far. A recording is not whole if it has stopped
  // early, or is cut short or damaged.
  [[nodiscard]] bool is_whole() const;
  // All that it lacks, apart from the gaps.
  [[nodiscard]] Coverage coverage() const;
  // The losses in that, followed by a sentence for each of the gaps.
  [[nodiscard]] std::vector<std::string> warnings(bool with_gaps = true) const;
  // Whether the program went on after the last recorded call, because the tracer had failed.
  [[nodiscard]] bool has_stopped() const;
  // The statistics that devices did not give, among what has been read so far.
  [[nodiscard]] const std::vector<GapCount>& gaps() const;
  // The last few among what has been read so far, oldest first.
  [[nodiscard]] const std::deque<ExceptionEvent>& exceptions() const;
  [[nodiscard]] bool has_dropped_exceptions() const;
  // The values of `ignore=` that it was made with. They are known after the first event.
  [[nodiscard]] const std::set<std::string>& ignored_lines() const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace simple_trace::recording
