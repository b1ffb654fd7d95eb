#pragma once

#include <filesystem>
#include <vector>

#include "recording/files/writer_info.h"

// Sorts the files of a folder into the runs that wrote them.
namespace simple_trace::files {

struct WrittenFile {
  WrittenFile(std::filesystem::path file, const WriterInfo& by);

  std::filesystem::path path;
  WriterInfo writer;
  Liveness liveness;
  int64_t last_alive_ns;  // when the writer was last known to be alive

  // Whether the writer exited with an error, or died before it could record how it ended.
  [[nodiscard]] bool failed() const;
};

// One start of a program, with all its ranks and workers.
struct ProgramRun {
  std::vector<WrittenFile> mains;    // in order of rank
  std::vector<WrittenFile> helpers;  // workers, subprocesses and a launcher, oldest first
  int64_t began_ns = INT64_MAX;

  [[nodiscard]] std::vector<const WrittenFile*> files() const;
  // The file that best shows that the run went wrong, or null.
  [[nodiscard]] const WrittenFile* failure() const;
  // A file whose writer may still be running, or null.
  [[nodiscard]] const WrittenFile* unfinished() const;
};

// Returns the runs, oldest first.
std::vector<ProgramRun> sort_into_runs(std::vector<WrittenFile> files);

}  // namespace simple_trace::files
