#pragma once

#include <optional>
#include <string>

#include "base/coverage.h"
#include "base/own_file.h"

namespace simple_trace::recording {

// What a recording says about its own completeness. Its place in the file's header is allocated
// from the start, so it can be written when the disk is full, and `keep` never drops it.
struct Manifest {
  Coverage coverage{};
  bool has_stopped = false;  // the program went on after the last call
  std::string keep{};        // the option
  std::string ranks{};       // those that `rank=` chose, or empty for all: see event/rank_list.h
};

// Returns nothing if it is damaged.
std::optional<Manifest> read_manifest(OwnFile& file);
// Leaves out the newest entries of the coverage if they do not fit, but skips before any loss.
void write_manifest(OwnFile& file, const Manifest& manifest);

}  // namespace simple_trace::recording
