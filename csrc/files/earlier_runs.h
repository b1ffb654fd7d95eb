#pragma once

#include <filesystem>

#include "files/names.h"
#include "files/writer.h"

// What becomes of the files that earlier runs have left.
namespace simple_trace::files {

// Beside the first run that failed.
inline constexpr size_t kEarlierRunsKept = 4;

inline Kept writer_kept_by(const Names& names) {
  return names.are_recordings() ? Kept::InHeader : Kept::InAttribute;
}

// Renames the file to NAME.old, and gives the one that had that name a date. Hold the name's Turn.
void set_aside(const std::filesystem::path& path, Kept kept);

// Deletes whole runs that have ended, except those that docs/files.md says are kept.
void delete_surplus_runs(const Names& names, const Writer& caller);

}  // namespace simple_trace::files
