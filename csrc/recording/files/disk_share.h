#pragma once

#include <sys/statvfs.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <system_error>

#include "base/own_file.h"
#include "base/text.h"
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

  Limits limits_for(OwnFile& file, const FileNames& names) {
    struct statvfs disk{};
    // Some file systems, such as those over an object store, do not tell their size.
    if (fstatvfs(file.descriptor(), &disk) != 0 || disk.f_blocks == 0) return {most_ / 2, most_};
    const uint64_t free = uint64_t{disk.f_bavail} * disk.f_frsize;
    const uint64_t own = std::max<uint64_t>(file.size(), 1);
    const uint64_t change = std::max(free, free_at_count_) - std::min(free, free_at_count_);
    if (own >= free / kShareWorthCounting && change > free / kShareWorthRecounting) {
      others_ = bytes_of_others(file, names);
      free_at_count_ = free;
    }
    const uint64_t all = own + others_;
    // Each byte that a file gains is also one less that is free. Files give back in proportion.
    const double kept = static_cast<double>(free + all) / static_cast<double>(2 * all);
    const uint64_t allowed = free >= all ? own + (free - all) / 2
                                         : static_cast<uint64_t>(static_cast<double>(own) * kept);
    const uint64_t at_most = own + (free - std::min(free, all / 2)) / 2;
    return {std::min(allowed, most_ / 2), std::min(at_most, most_)};
  }

  // A write has failed although there seemed to be room, as it does under a quota.
  void note_no_room(OwnFile& file) { most_ = std::min(most_, file.size()); }

 private:
  // Listing the folder is slow, so it waits until the file has this share of the free space, and is
  // repeated only when that space has changed by the second share.
  static constexpr uint64_t kShareWorthCounting = 4096;

  static constexpr uint64_t kShareWorthRecounting = 16;

  // Counted in full, one large earlier run would leave nothing to the run that matters.
  static constexpr uint64_t kDiscountOfEarlierRuns = 3;

  static uint64_t bytes_of_others(const OwnFile& own, const FileNames& names) {
    uint64_t bytes = 0;
    for (const FileNames::Found& found : names.list()) {
      const auto [identity, size] = identity_and_size_of(found.path);
      if (identity != own.identity()) bytes += found.is_old ? size / kDiscountOfEarlierRuns : size;
    }
    return bytes;
  }

  uint64_t most_ = UINT64_MAX;
  uint64_t others_ = 0;  // the bytes of the output's other files
  uint64_t free_at_count_ = 0;
};

// Whether a copy of this size would still leave as much free in the folder as it takes.
inline bool has_room_for(uint64_t bytes, const std::filesystem::path& folder) {
  return bytes <= std::filesystem::space(folder).available / 2;
}

inline std::system_error too_little_room_for(const std::filesystem::path& path) {
  return {ENOSPC, std::generic_category(),
          "cannot write to " + quote(path.native()) + " and leave room for the program's files"};
}

}  // namespace simple_trace::files
