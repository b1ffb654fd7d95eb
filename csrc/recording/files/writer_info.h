#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

#include "base/own_file.h"
#include "base/process.h"

namespace simple_trace::files {

inline constexpr std::array<char, 8> kRecordingMagic = {'\x89', 'S', 'T', 'R', 'A', 'C', 'E', '\n'};

// Who wrote a file, and how that process ended. A recording has it in its header, and a text trace
// in an extended attribute. docs/format.md specifies it.
struct WriterInfo {
  static constexpr uint64_t kOffset = 64;  // in a recording
  enum class State : uint8_t { Tracing, SwitchedOff, Exited };
  enum Flag : uint8_t {
    kWorker = 1,
    kJoined = 2,         // its rank comes from a process group, not just from the environment
    kLocks = 4,          // it locks the file while it traces
    kAfterCleanRun = 8,  // the previous file with this name came from a successful run
    kTrained = 16,       // it began to train, so its count of steps started again
  };

  uint64_t checksum = 0;  // of the members below
  uint64_t id = 0;
  uint64_t parent = 0;  // the id of the ancestor that named the same output, or 0
  uint64_t output = 0;  // a hash of the name that `output=` gave
  uint64_t name = 0;    // a hash of the name that the tracer gave this file
  uint64_t launch = 0;  // the same for all ranks that a launcher started together
  int64_t began_ns = 0;
  int64_t exited_ns = 0;
  uint64_t boot = 0;           // tells one running kernel from another
  uint64_t process_table = 0;  // tells one view of /proc from another
  uint64_t start_ticks = 0;    // tells a process from a later one with its pid
  int32_t pid_in_table = 0;
  int32_t pid = 0;
  int32_t rank = process::kNoRank;
  int32_t ranks = 0;
  State state = State::Tracing;
  uint8_t status = 0;  // the exit status
  uint8_t flags = 0;
  std::array<char, 85> host{};

  [[nodiscard]] bool is(Flag flag) const { return (flags & flag) != 0; }
  [[nodiscard]] std::string_view host_name() const;
  // Whether the tracer gave the file this name. If not, it is a copy that someone wants to keep.
  [[nodiscard]] bool named(const std::filesystem::path& path) const;
};
static_assert(sizeof(WriterInfo) == 192);

uint64_t hash_of(std::string_view text);

// Where a file keeps its WriterInfo.
enum class InfoPlace : uint8_t { InHeader, InAttribute };

uint64_t checksum_of(const WriterInfo& writer);
// Returns nothing if the file has no WriterInfo, or a damaged one.
std::optional<WriterInfo> read_writer(OwnFile& file, InfoPlace place);
std::optional<WriterInfo> read_writer(const std::filesystem::path& path, InfoPlace place);
void write_writer(OwnFile& file, InfoPlace place, WriterInfo writer);

// Decides whether the process that wrote a file is still running. Pids are reused, and the process
// may be on another host, so its pid alone is not enough.

// Fills in the members of `writer` that identify the calling process and its host.
void sign_as_this_process(WriterInfo& writer);
bool is_same_process(const WriterInfo& one, const WriterInfo& other);

enum class Liveness : uint8_t {
  Gone,
  Alive,
  Unknown,  // it ran on another host, whose locks are not visible here
};
Liveness liveness_of(const std::filesystem::path& path, const std::optional<WriterInfo>& writer);

// Whether a mount shares locks between hosts, judging by its type and options in /proc/mounts.
bool locks_span_hosts(std::string_view type, std::string_view options);

// The file's modification time, or 0 if it does not exist.
int64_t modified_ns(const std::filesystem::path& path);
// Unlike now_ns(), this follows changes to the system clock, as file times do.
int64_t wall_time_ns();
// By that clock, and up to a hundredth of a second too early.
int64_t start_of_process_ns();

}  // namespace simple_trace::files
