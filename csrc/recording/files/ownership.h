#pragma once

#include <cstdint>
#include <filesystem>

#include "recording/files/writer_info.h"

namespace simple_trace::files {

// Whether the tracer wrote everything in this file, and so may rename or delete it. The contents
// decide, because a program can append to a text trace. Only the first `most_bytes` are read.
bool holds_only_a_trace(const std::filesystem::path& path, InfoPlace place,
                        uint64_t most_bytes = UINT64_MAX);

// A plain file with nothing in it, as mktemp leaves one. The tracer writes into it where it is.
bool is_empty_file(const std::filesystem::path& path);

// Where a chain of symbolic links leads, even if no file is there yet.
std::filesystem::path behind_links(std::filesystem::path path);

}  // namespace simple_trace::files
