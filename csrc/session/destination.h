#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "base/console.h"
#include "recording/files/lineage.h"
#include "recording/files/output_file.h"
#include "session/hooks.h"
#include "session/steps.h"

namespace simple_trace {

// What `output=` names: a console, a stream or a file. For a file, it works out whether this
// process writes as a single program, as a rank or as a worker. Use it under process::mutex().
class Destination {
 public:
  // Returns the same object for the same output, among the last 1,000 that were named. It creates
  // the folder but no file, and throws std::invalid_argument if the path cannot be written.
  static std::shared_ptr<Destination> named(const std::string& output);

  // Makes the next session with this output begin a new file, unless one is still writing to it.
  static void start_afresh(const std::string& output);

  // These three update every file that this process has written. They take the lock themselves.
  static void follow_rank();
  static void note_exit(int status);
  static void note_exec(bool is_under_way);

  explicit Destination(Console console) : console_(console) {}
  Destination(std::filesystem::path path, const std::string& given);

  [[nodiscard]] std::optional<Console> console() const { return console_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  // The same from any working directory, and with any link left as it is.
  [[nodiscard]] const std::filesystem::path& given_path() const { return given_path_; }
  // The file that this process has written, whose name may include a rank or a pid, or else path().
  [[nodiscard]] std::filesystem::path written_path() const;
  // A device, a pipe, or a name for a descriptor that is already open, such as /dev/stdout.
  [[nodiscard]] bool is_stream() const { return stream_ != 0; }
  // Whether an ancestor of this process named it too.
  [[nodiscard]] bool is_inherited() const { return ancestor_.has_value(); }

  // Step numbers, like call indexes, carry on when a later session appends to the same file.
  const std::shared_ptr<Steps> steps = std::make_shared<Steps>();
  // So does the table of living storages.
  const std::shared_ptr<MemoryAccount> memory_account = std::make_shared<MemoryAccount>();

  // A recording is wanted from now on, or no longer. See recording/files/start_marker.h.
  void note_start();
  void note_end();
  // Whether this process was asked for a recording, and nothing yet shows that its run exists.
  [[nodiscard]] bool awaits_first_op() const;

  // Both throw std::system_error.
  [[nodiscard]] std::shared_ptr<OwnFile> open_stream() const;
  // Others see the file as in use for as long as a copy of the pointer lives.
  std::shared_ptr<files::OutputFile> open_file();

 private:
  // Whether its file is being opened again and again, so that most checks can be spared.
  [[nodiscard]] bool stays_open() const;
  [[nodiscard]] bool is_open_at(const std::string& output) const;
  [[nodiscard]] files::FileNames names() const { return {path_, given_path_.native()}; }
  void refuse_if_foreign() const;
  void begin_as_child_of(std::optional<files::OutputOwner> ancestor);
  // Brings `writer_` up to date. Returns whether the process's rank or role has changed.
  bool identify();

  std::optional<Console> console_;
  std::filesystem::path path_;
  std::filesystem::path given_path_;
  uint64_t stream_ = 0;  // its identity when it was named
  uint64_t last_named_ = 0;

  uint32_t forks_ = process::forks;
  std::optional<files::OutputOwner> ancestor_;
  files::OutputOwner owner_;  // what a forked child has for its ancestor
  files::WriterInfo writer_;
  bool is_own_task_ = true;  // and not merely started by another
  enum class Marker : uint8_t { None, Found, Left, Removed };
  Marker marker_ = Marker::None;
  std::shared_ptr<files::OutputFile> output_file_;
  std::weak_ptr<files::OutputFile> in_use_;
};

}  // namespace simple_trace
