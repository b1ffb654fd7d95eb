#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "trace/host.h"
#include "trace/steps.h"

namespace simple_trace {

// What `output=` names: a console stream or a path. It decides which file this process writes, so
// that no process overwrites another's trace or an earlier run's. There is one for each output,
// kept until the process ends. Use it under process::mutex().
class Destination {
 public:
  // Throws std::invalid_argument if the path cannot be written. Creates no file.
  static Destination& named(const std::string& output);

  // The environment variable by which a child process learns that a path is taken.
  static constexpr const char* kOwnersVariable = "SIMPLE_TRACE_OWNERS";

  [[nodiscard]] std::optional<Console> console() const { return console_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // Like indexes, step numbers go on when a file is appended to.
  const std::shared_ptr<Steps> steps = std::make_shared<Steps>();

  struct File {
    int descriptor;  // the caller's to close
    std::filesystem::path path;
  };
  // Opens this process's file with open(2)'s `flags`. The first time, an earlier run's file is
  // renamed to NAME.old. Throws std::system_error.
  File open(int flags, int rank);

 private:
  explicit Destination(Console console) : console_(console) {}
  explicit Destination(std::filesystem::path path);

  [[nodiscard]] std::filesystem::path path_with(const std::string& tag) const;

  std::optional<Console> console_;
  std::filesystem::path path_;
  int owner_pid_ = 0;  // of the first process of this rank to name the path
  int owner_rank_ = 0;
  int opened_by_pid_ = 0;
  int opened_for_rank_ = 0;
  std::filesystem::path opened_path_;
};

}  // namespace simple_trace
