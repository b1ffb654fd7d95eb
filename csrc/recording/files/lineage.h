#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "base/process.h"

// An environment variable through which a process tells its descendants which outputs it owns.
namespace simple_trace::files {

inline constexpr const char* kOwnersVariable = "SIMPLE_TRACE_OWNERS";

struct OutputOwner {
  uint64_t id = 0;  // as in its WriterInfo
  int pid = 0;
  int rank = process::kNoRank;
  int rank_from_launcher = process::kNoRank;
  uint64_t task = 0;  // see process::task_signature()
};

// inherited_owner() returns the nearest ancestor that owns the output. Call both functions under
// process::mutex().
std::optional<OutputOwner> inherited_owner(const std::filesystem::path& output);
void tell_descendants(const std::filesystem::path& output, const OutputOwner& owner);

}  // namespace simple_trace::files
