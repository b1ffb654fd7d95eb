#pragma once

#include <any>
#include <atomic>
#include <memory>
#include <optional>

#include "base/own_file.h"
#include "recording/files/disk_share.h"
#include "recording/files/mapped_writer.h"
#include "recording/files/names.h"
#include "recording/files/writer_info.h"

namespace simple_trace::files {

// The file that this process writes for one output. Opening one never overwrites anything, and
// never moves a file that a living process is writing, or that the tracer did not write. Use it
// under process::mutex(). Its methods throw std::system_error.
class OutputFile : public std::enable_shared_from_this<OutputFile> {
 public:
  // The file's name includes the pid if `wants_plain_name` is false, or if the plain name is in
  // use.
  OutputFile(FileNames names, const WriterInfo& writer, bool wants_plain_name);

  [[nodiscard]] OwnFile& file() { return *file_; }
  [[nodiscard]] const WriterInfo& writer() const { return writer_; }

  // Whether the file still has this process's WriterInfo in it, so that it may be written.
  bool is_intact();
  // Call this when the file has been truncated or overwritten. The tracer then never touches it
  // again.
  void abandon();
  [[nodiscard]] bool is_abandoned() const { return abandoned_; }

  // Call suspend() when tracing is switched off, and resume() when it is switched on again.
  // resume() returns false if the file has been moved or changed in between.
  void suspend();
  bool resume();
  [[nodiscard]] bool was_opened_before() const { return was_resumed_; }
  void note_exit(int status);
  // Call this with true before exec(), and with false if exec() fails.
  void note_exec(bool is_under_way);
  void note_training();
  // Renames the file, once the process knows its rank.
  void become(const WriterInfo& writer);

  // Copies the recording to nan-NAME, which `keep` leaves alone, and returns that path.
  std::filesystem::path save_copy();

  // How much of `keep` this file may use, given that a process shares the limit with its workers.
  uint64_t share_of(uint64_t keep);
  // See DiskShare.
  DiskShare::Limits share_of_disk() { return disk_share_.limits_for(*file_, names_); }
  // For a text trace, which can drop nothing. It throws, and takes the lock itself.
  void require_room(size_t bytes);
  void note_no_room() { disk_share_.note_no_room(*file_); }

  std::any layout;  // state that the file's sink keeps while tracing is off
  int users = 0;
  int spares = 0;  // idle recorders, which keep the file open while it is suspended
  std::atomic<bool> has_heartbeat{false};

 private:
  // The file without a pid in its name. Earlier runs are deleted if it exists, or with `tidies`.
  [[nodiscard]] std::filesystem::path prepare_plain_name(bool tidies) const;
  [[nodiscard]] bool free_plain_name(const std::filesystem::path& path);
  [[nodiscard]] std::filesystem::path reserve_name_with_pid(int pid, int rank) const;
  void open_as(const std::filesystem::path& path);
  void update();
  bool set_state_quickly(WriterInfo::State from, WriterInfo::State to);

  FileNames names_;
  InfoPlace place_;
  WriterInfo writer_;
  std::unique_ptr<OwnFile> file_;
  DiskShare disk_share_;
  std::atomic<int64_t> unchecked_room_{0};  // what may be written before the disk is asked again
  bool has_plain_name_ = false;
  bool has_workers_ = false;
  bool abandoned_ = false;
  bool was_resumed_ = false;
  uint64_t suspended_size_ = 0;
  uint64_t suspended_resizes_ = 0;
  std::optional<MappedWriter> mapped_writer_;  // only while there are spares
};

}  // namespace simple_trace::files
