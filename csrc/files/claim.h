#pragma once

#include <any>
#include <memory>

#include "base/own_file.h"
#include "files/names.h"
#include "files/writer.h"

namespace simple_trace::files {

// The file that this process writes for one output. Taking it overwrites nothing, and moves nothing
// that a living process writes. Use it under process::mutex(). It throws std::system_error.
class Claim {
 public:
  // Unless `wants_plain_name`, the file's name has the pid in it. So it has if the name is in use.
  Claim(Names names, const Writer& writer, bool wants_plain_name);

  [[nodiscard]] OwnFile& file() { return *file_; }
  [[nodiscard]] const Writer& writer() const { return writer_; }

  // Whether the file still has this process's Writer in it, so that it may be written.
  bool is_intact();
  // Call it once the file has been cut or rewritten. It is not touched again.
  void abandon();

  // When tracing is switched off, and on again. The second is false if the file has since been
  // moved or changed.
  void rest();
  bool resume();
  void note_exit(int status);
  // Before the process replaces itself with another program, and if that fails.
  void note_exec(bool is_under_way);
  // Renames the file, once the process knows its rank.
  void become(const Writer& writer);

  // Copies the recording to nan-NAME, which `keep` leaves alone, and returns that path.
  std::filesystem::path save_copy();

  // How much of `keep` this file may take, with a process and its workers sharing it.
  uint64_t share_of(uint64_t keep);

  std::any layout;  // what its writer must remember between enablings
  int users = 0;

 private:
  [[nodiscard]] bool free_plain_name(const std::filesystem::path& path);
  [[nodiscard]] std::filesystem::path reserve_name_with_pid(int pid, int rank) const;
  void open_as(const std::filesystem::path& path);
  void update();

  Names names_;
  Kept kept_;
  Writer writer_;
  std::unique_ptr<OwnFile> file_;
  bool has_plain_name_ = false;
  bool has_workers_ = false;
  bool abandoned_ = false;
  uint64_t size_at_rest_ = 0;
};

}  // namespace simple_trace::files
