#pragma once

#include <filesystem>

#include "recording/files/names.h"
#include "recording/files/writer_info.h"

// What becomes of the files that earlier runs have left.
namespace simple_trace::files {

// The first run that failed is kept in addition to these.
inline constexpr size_t kEarlierRunsKept = 4;

inline InfoPlace info_place_for(const FileNames& names) {
  return names.are_recordings() ? InfoPlace::InHeader : InfoPlace::InAttribute;
}

// Renames the file to NAME.old, after adding a date to the name of any existing NAME.old. The
// caller must hold the name's NameLock.
void set_aside(const std::filesystem::path& path, InfoPlace place);

// Deletes whole runs that have ended, except those that docs/files.md says are kept.
void delete_surplus_runs(const FileNames& names, const WriterInfo& caller);

}  // namespace simple_trace::files
