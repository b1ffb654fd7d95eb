#pragma once

#include <array>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "recording/format.h"

namespace simple_trace::cli {

// A shell glob after -o easily names one.
inline void refuse_to_overwrite_a_recording(const std::filesystem::path& output) {
  std::error_code absent;
  std::array<char, recording::kMagic.size()> start{};
  if (std::filesystem::is_regular_file(output, absent))
    std::ifstream(output, std::ios::binary).read(start.data(), start.size());
  if (start == recording::kMagic)
    throw std::runtime_error("that would overwrite the recording: give -o another name");
}

}  // namespace simple_trace::cli
