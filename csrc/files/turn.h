#pragma once

#include <chrono>
#include <filesystem>

namespace simple_trace::files {

// A lock on a file name. While it is held, no other traced process on any host renames or deletes
// that file. The lock is a hidden folder next to the file, because creating a folder is atomic even
// where file locks do not work.
class Turn {
 public:
  explicit Turn(const std::filesystem::path& name,
                std::chrono::milliseconds patience = std::chrono::seconds(2));
  ~Turn();
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  // False if another process held the lock for longer than `patience`.
  explicit operator bool() const { return has_come_; }

 private:
  std::filesystem::path marker_;
  bool has_come_ = false;
};

}  // namespace simple_trace::files
