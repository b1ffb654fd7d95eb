#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "base/coverage.h"
#include "base/process.h"
#include "recording/read/process_exit.h"

namespace simple_trace::recording {

// The recordings that a command was pointed at.
struct Job {
  struct Member {
    std::filesystem::path path;
    int rank = process::kNoRank;
    bool is_helper = false;  // a worker, a subprocess or a launcher
    ProcessExit exit{};
  };

  // Each path is a recording or a folder. Of all that is in the folders, it takes the newest run.
  // Throws Refusal if a folder has no recording.
  static Job at(std::span<const std::string> paths);
  static Job at(const std::string& path) { return at({&path, 1}); }

  // Adds the workers of the recordings that were named one by one, from beside those.
  void add_workers();

  [[nodiscard]] std::vector<std::filesystem::path> paths() const;
  // The members that are not helpers.
  [[nodiscard]] std::span<const Member> mains() const;
  // The notes, for a command that has no verdict. They include the files that are missing.
  [[nodiscard]] std::vector<std::string> notes_to_print() const;
  // What is missing from the job as a whole. Each recording has its own coverage besides.
  [[nodiscard]] Coverage coverage() const;
  // False if the user named a single file, which is then read without the other ranks.
  [[nodiscard]] bool is_meant_whole() const { return from_folder || mains().size() > 1; }

  std::vector<Member> members;  // helpers last
  bool from_folder = false;
  std::vector<int> missing_ranks;
  std::vector<std::string> notes;  // on earlier runs, and on files that were passed over
  Coverage of_files;               // the part of coverage() that shows in its folders
  std::vector<Job> troubled;       // the folder's earlier runs that crashed, failed or hang
};

}  // namespace simple_trace::recording
