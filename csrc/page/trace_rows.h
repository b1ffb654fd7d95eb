#pragma once

#include <filesystem>
#include <span>

#include "report/json.h"

namespace simple_trace::page {

// The calls of one recording, in the form that trace.js reads. If it has more than `most` of its
// `calls`, only the first, the last and those around the `marked` ones are kept.
Json trace_json(const std::filesystem::path& path, uint64_t calls, std::span<const CallId> marked,
                uint64_t most);

// How findings and rows name a thread to each other.
std::string thread_key(const ThreadId& thread);

}  // namespace simple_trace::page
