#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace simple_trace::files {

bool names_a_recording(std::string_view output);

// The names of the files that one `output=` gives rise to, as docs/files.md lists them.
class FileNames {
 public:
  explicit FileNames(const std::filesystem::path& output) : FileNames(output, output.native()) {}
  // `given` is the name as the user gave it, which may be a link to `output`.
  FileNames(std::filesystem::path output, std::string_view given);

  [[nodiscard]] const std::filesystem::path& output() const { return output_; }
  [[nodiscard]] bool are_recordings() const { return are_recordings_; }
  // The same names in another folder.
  [[nodiscard]] FileNames in(const std::filesystem::path& folder) const;
  // run.trace or run.rank3.trace
  [[nodiscard]] std::filesystem::path of_rank(int rank) const;
  // run.PID.trace or run.PID.rank3.trace, and from the second attempt run.PID-2.trace
  [[nodiscard]] std::filesystem::path of_process(int pid, int rank, int attempt) const;

  struct Found {
    std::filesystem::path path;
    int rank;
    bool has_pid;
    bool is_old;
  };
  // The files in the folder that have such names, or had them before they were set aside.
  [[nodiscard]] std::vector<Found> list() const;

 private:
  [[nodiscard]] std::filesystem::path tagged(const std::string& tag, int rank) const;

  std::filesystem::path output_;
  bool are_recordings_;
};

// "run.trace" for run.trace, run.trace.old and run.trace.20260131-235959.old
std::string original_name(const std::filesystem::path& path);
// An unused name such as run.trace.20260131-235959.old, for a file last written at `time_ns`.
std::filesystem::path dated_name(const std::filesystem::path& original, int64_t time_ns);

// A lock on a file name. While it is held, no other traced process on any host renames or deletes
// that file. The lock is a hidden folder next to the file, because creating a folder is atomic even
// where file locks do not work.
class NameLock {
 public:
  explicit NameLock(const std::filesystem::path& name,
                    std::chrono::milliseconds timeout = std::chrono::seconds(2));
  ~NameLock();
  NameLock(const NameLock&) = delete;
  NameLock& operator=(const NameLock&) = delete;

  // False if another process held the lock for longer than `timeout`.
  explicit operator bool() const { return is_held_; }

 private:
  std::filesystem::path marker_;
  bool is_held_ = false;
};

}  // namespace simple_trace::files
