#pragma once

#include <filesystem>
#include <vector>

#include "recording/files/names.h"
#include "recording/files/runs.h"

namespace simple_trace::files {

// The files that one process's workers have at this moment.
class Workers {
 public:
  // Once this many workers have finished, a new worker takes over the file of one of them.
  static constexpr size_t kMostFinished = 8;

  // `except` is the caller's own file.
  Workers(const FileNames& names, uint64_t parent, int rank, const std::filesystem::path& except);

  [[nodiscard]] bool empty() const { return running_.empty() && finished_.empty(); }

  // Moves a finished worker's file to `path`, if there are too many. Returns whether it did.
  [[nodiscard]] bool take_over_one(const std::filesystem::path& path) const;

  // Returns how large the caller's file may grow, as one more worker, so that the workers and their
  // parent together stay within `keep`. It deletes the files of finished workers to make room.
  [[nodiscard]] uint64_t make_room(uint64_t keep) const;

 private:
  std::vector<WrittenFile> running_;
  std::vector<WrittenFile> finished_;  // least worth keeping first
  size_t expendable_ = 0;  // how many may be reused or deleted: all but the first failure
  uint64_t parents_bytes_ = 0;
};

}  // namespace simple_trace::files
