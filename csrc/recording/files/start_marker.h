#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

// A recording is opened only at the first op. Until then an empty, hidden file says that a run has
// started, so that the previous run is not taken for it if it dies or hangs that early.
namespace simple_trace::files {

// `output` is the hash of its file name, as in WriterInfo::output.
std::filesystem::path start_marker(const std::filesystem::path& folder, uint64_t output);
std::filesystem::path start_marker(const std::filesystem::path& output);
std::vector<std::filesystem::path> start_markers_in(const std::filesystem::path& folder);

// These ignore failures. The first returns false if the marker was there already.
bool leave_start_marker(const std::filesystem::path& output);
void remove_start_marker(const std::filesystem::path& output);

}  // namespace simple_trace::files
