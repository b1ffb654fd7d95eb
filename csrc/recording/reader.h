#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "recording/read_event.h"
#include "trace/details.h"
#include "trace/gaps.h"

namespace simple_trace::recording {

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
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  // Null at the end.
  const ReadEvent* next();

  // The first, if there are several.
  [[nodiscard]] const std::filesystem::path& path() const;
  // When its earliest block begins, if it has any.
  [[nodiscard]] std::optional<int64_t> start_ns() const;
  // What was recorded.
  [[nodiscard]] const Details& details() const;
  // That of its newest thread, since a process may join a job after its first ops.
  [[nodiscard]] int rank() const;
  // Whether `keep` has dropped its start.
  [[nodiscard]] bool trimmed() const;
  // From 0 to 1.
  [[nodiscard]] double progress() const;
  // What was cut off or skipped, among what has been read so far.
  [[nodiscard]] std::vector<std::string> warnings() const;
  // The figures that devices did not give, among what has been read so far.
  [[nodiscard]] const std::vector<GapCount>& gaps() const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace simple_trace::recording
