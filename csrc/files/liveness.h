#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "files/writer.h"

// Decides whether the process that wrote a file is still running. Pids are reused, and the process
// may be on another host, so its pid alone is not enough.
namespace simple_trace::files {

// Fills in the members of `writer` that identify the calling process and its host.
void sign_as_this_process(Writer& writer);
bool is_same_process(const Writer& one, const Writer& other);

enum class Life : uint8_t {
  Gone,
  Alive,
  Unknown,  // it ran on another host, whose locks are not visible here
};
Life life_of(const std::filesystem::path& path, const std::optional<Writer>& writer);

// Whether a mount shares locks between hosts, judging by its type and options in /proc/mounts.
bool locks_span_hosts(std::string_view type, std::string_view options);

// The file's modification time, or 0 if it does not exist.
int64_t modified_ns(const std::filesystem::path& path);
// Unlike now_ns(), this follows changes to the system clock, as file times do.
int64_t wall_time_ns();

}  // namespace simple_trace::files
