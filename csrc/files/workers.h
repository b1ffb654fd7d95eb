#pragma once

#include <filesystem>
#include <vector>

#include "files/names.h"
#include "files/runs.h"

namespace simple_trace::files {

// The files that one process's workers have at this moment.
class Workers {
 public:
  // A new worker takes over a finished one's file once there are this many.
  static constexpr size_t kMostFinished = 8;

  // `except` is the caller's own file.
  Workers(const Names& names, uint64_t parent, int rank, const std::filesystem::path& except);

  [[nodiscard]] bool empty() const { return running_.empty() && finished_.empty(); }

  // Moves a finished worker's file to `path`, if there are too many. Returns whether it did.
  [[nodiscard]] bool take_over_one(const std::filesystem::path& path) const;

  // How large the caller's file may be, if it is one more worker and all of them stay within `keep`
  // together with their parent. It deletes finished workers' files to make that room.
  [[nodiscard]] uint64_t make_room(uint64_t keep) const;

 private:
  std::vector<WrittenFile> running_;
  std::vector<WrittenFile> finished_;  // least worth keeping first
  size_t expendable_ = 0;              // how many of those are not the first that failed
  uint64_t parents_bytes_ = 0;
};

}  // namespace simple_trace::files
