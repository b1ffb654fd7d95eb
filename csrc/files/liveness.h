#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "files/writer.h"

// Whether a file's writer is still there, although pids repeat and it may be on another host.
namespace simple_trace::files {

// Fills in the members that say which process, on which host, is the calling one.
void sign_as_this_process(Writer& writer);
bool is_same_process(const Writer& one, const Writer& other);

enum class Life : uint8_t {
  Gone,
  Alive,
  Unknown,  // it is on another host, whose locks do not show here
};
Life life_of(const std::filesystem::path& path, const std::optional<Writer>& writer);

// By a mount's type and options, as /proc/mounts has them.
bool locks_span_hosts(std::string_view type, std::string_view options);

// When it was last written, or 0 if it is not there.
int64_t modified_ns(const std::filesystem::path& path);
// Unlike now_ns(), it follows the system's clock, as the times of files do.
int64_t wall_time_ns();

}  // namespace simple_trace::files
