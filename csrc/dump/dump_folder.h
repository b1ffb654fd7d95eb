#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "event/dump_store.h"
#include "event/finding.h"

namespace simple_trace::dump {

// What `dump=` names. It and its subfolders are made only when there is something to save.
class DumpFolder {
 public:
  // Throws std::invalid_argument if no folder could be made there.
  DumpFolder(const std::string& given, std::vector<std::string> asked_calls);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] bool has_asked_calls() const { return !asked_calls_.empty(); }

  // Saves what `finding.dump` asks for, and adds to the finding where that is, what it lacks, or
  // why it could not be saved.
  void save(Finding& finding) const;
  // The same for a call that `at=` names. Returns the subfolder, if one was written.
  std::optional<std::filesystem::path> save_asked(Finding& finding,
                                                  const DumpRequest& request) const;

 private:
  // Throws std::exception, and then leaves nothing behind.
  [[nodiscard]] std::filesystem::path write(const DumpRequest& request, const DumpFiles& dump_files,
                                            const std::string& report) const;
  [[nodiscard]] std::filesystem::path make_subfolder(const DumpHandle& handle) const;

  std::filesystem::path path_;            // absolute, since the program may change its folder
  std::vector<std::string> asked_calls_;  // by `at=`
};

// Writes the subfolder's replay.py, or writes it anew. Throws std::system_error.
void write_replay(const std::filesystem::path& subfolder, const DumpRequest& request,
                  const DumpFiles& dump_files, const std::string& report);

}  // namespace simple_trace::dump
