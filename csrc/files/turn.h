#pragma once

#include <chrono>
#include <filesystem>

namespace simple_trace::files {

// While it lives, no other process, on any host, renames or deletes the file that has this name. It
// is a hidden folder beside the file, since making one is atomic even where locks are not.
class Turn {
 public:
  explicit Turn(const std::filesystem::path& name,
                std::chrono::milliseconds patience = std::chrono::seconds(2));
  ~Turn();
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  // False if another process kept it for too long.
  explicit operator bool() const { return has_come_; }

 private:
  std::filesystem::path marker_;
  bool has_come_ = false;
};

}  // namespace simple_trace::files
