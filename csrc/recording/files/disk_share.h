#pragma once

#include <cstdint>
#include <filesystem>
#include <system_error>

#include "base/own_file.h"
#include "recording/files/names.h"

namespace simple_trace::files {

// Decides how large a file may grow, so that the program keeps room for its own files. All the
// files of one output together take no more than the disk still has free.
class DiskShare {
 public:
  struct Limits {
    uint64_t allowed;  // a recording drops its oldest calls to stay within this
    uint64_t at_most;  // a file that cannot drop any more stops at this size
  };

  Limits limits_for(OwnFile& file, const FileNames& names);
  // A write has failed although there seemed to be room, as it does under a quota.
  void note_no_room(OwnFile& file) { most_ = std::min(most_, file.size()); }

 private:
  uint64_t most_ = UINT64_MAX;
  uint64_t others_ = 0;  // the bytes of the output's other files
  uint64_t free_at_count_ = 0;
};

// Whether a copy of this size would still leave as much free in the folder as it takes.
bool has_room_for(uint64_t bytes, const std::filesystem::path& folder);

std::system_error too_little_room_for(const std::filesystem::path& path);

}  // namespace simple_trace::files
