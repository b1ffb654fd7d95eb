#include "recording/files/start_marker.h"

#include <fcntl.h>
#include <spdlog/fmt/fmt.h>
#include <sys/stat.h>
#include <unistd.h>

#include "recording/files/writer_info.h"

namespace simple_trace::files {
namespace {

constexpr std::string_view kMarkerPrefix = ".simple-trace-started-";

}  // namespace

std::filesystem::path start_marker(const std::filesystem::path& folder, uint64_t output) {
  return folder / fmt::format("{}{:x}", kMarkerPrefix, output);
}

std::filesystem::path start_marker(const std::filesystem::path& output) {
  return start_marker(output.parent_path(), hash_of(output.filename().native()));
}

std::vector<std::filesystem::path> start_markers_in(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> markers;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(folder, unreadable)) {
    if (entry.path().filename().native().starts_with(kMarkerPrefix)) markers.push_back(entry);
  }
  return markers;
}

bool leave_start_marker(const std::filesystem::path& output) {
  const std::filesystem::path marker = start_marker(output);
  if (const int made = open(marker.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      made >= 0) {
    close(made);
    return true;
  }
  utimensat(AT_FDCWD, marker.c_str(), nullptr, AT_SYMLINK_NOFOLLOW);
  return false;
}

void remove_start_marker(const std::filesystem::path& output) {
  unlink(start_marker(output).c_str());
}

}  // namespace simple_trace::files
