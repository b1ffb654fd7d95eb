#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <string>

namespace simple_trace {

// The file, pipe or device that a descriptor refers to.
struct Target {
  uint64_t identity = 0;  // zero if it is closed
  bool is_pipe = false;   // or a socket
};
Target target_of(int descriptor);
// Zero if there is no such file.
uint64_t identity_of(const std::filesystem::path& path);
std::pair<uint64_t, uint64_t> identity_and_size_of(const std::filesystem::path& path);
// The first kilobyte of a file, such as one in /proc. Empty if it cannot be read.
std::string start_of(const std::string& path);

// A file that the tracer has open. The program may close our descriptor and then get the same
// number for a file of its own. Each use therefore checks the descriptor, and reopens the file if
// necessary. The methods throw std::system_error.
class OwnFile {
 public:
  OwnFile(std::filesystem::path path, int flags);
  ~OwnFile() { release(); }
  OwnFile(const OwnFile&) = delete;
  OwnFile& operator=(const OwnFile&) = delete;

  // The descriptor, which is never 0, 1 or 2. Use it immediately, and do not store it.
  int descriptor();
  // Closes the descriptor until it is next needed.
  void release();

  // Call these two under process::mutex() if other threads use the file.
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  void moved_to(std::filesystem::path path) { path_ = std::move(path); }
  [[nodiscard]] uint64_t identity() const { return identity_; }

  uint64_t size();
  // Returns the number of bytes read, which is less than `bytes` at the end of the file.
  size_t read_at(uint64_t offset, void* data, size_t bytes);
  void write_at(uint64_t offset, const void* data, size_t bytes);
  // Extends the file to cover this range, and allocates the disk space if the file system can.
  void reserve(uint64_t offset, uint64_t bytes);
  void resize(uint64_t bytes);
  // How often those two have been called.
  [[nodiscard]] uint64_t resizes() const { return resizes_; }

  // Shows other processes that the file is being written, until unlock() or this process's death.
  // Returns whether the file system really keeps the lock.
  bool lock();
  void unlock();
  static bool is_locked(const std::filesystem::path& path);

 private:
  int open_with(int flags);
  [[nodiscard]] bool is_mine(int descriptor) const;
  void check(int error, const char* doing) const;

  std::filesystem::path path_;
  int flags_;
  uint64_t identity_ = 0;
  uint64_t resizes_ = 0;
  int tag_ = 0;
  bool locked_ = false;
  std::atomic<int> descriptor_{-1};
  std::atomic<uint64_t> openings_when_checked_{0};
};

}  // namespace simple_trace
