#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "recording/files/output_file.h"

// A process that crashes or is killed cannot say how it ended, so it notes beforehand, in its
// recording's header, when it was last alive and any fatal signal.
namespace simple_trace::files {

struct Heartbeat {
  static constexpr uint64_t kOffset = 40;

  int64_t alive_ns = 0;  // when it was last known to be alive, or 0
  uint64_t faulted = 0;  // the WriterInfo::id of the process that the rest is about
  int32_t signal = 0;
  int32_t tid = 0;
};
static_assert(Heartbeat::kOffset + sizeof(Heartbeat) == WriterInfo::kOffset);

// All zeros if the file cannot be read.
Heartbeat read_heartbeat(const std::filesystem::path& path, const WriterInfo& writer);

// From now on, a segfault, an abort or a similar signal is noted in this file before it takes its
// course. Call it under process::mutex(), and again now and then, since handlers can be replaced.
void note_faults_in(OutputFile& output_file);

// Starts a thread that notes the time in the file for as long as that is in use. This is what tells
// a rank that had waited for minutes when it was killed from one that had only just arrived.
// It does nothing if that thread is running.
void start_heartbeat(OutputFile& output_file);

}  // namespace simple_trace::files
