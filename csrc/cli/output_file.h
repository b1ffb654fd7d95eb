#pragma once

#include <array>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "base/text.h"
#include "recording/format.h"

namespace simple_trace::cli {

// A shell glob after -o can easily expand to the name of a recording.
inline void refuse_to_overwrite_a_recording(const std::string& output,
                                            const std::string& option = "-o") {
  std::error_code absent;
  std::array<char, recording::kMagic.size()> start{};
  if (std::filesystem::is_regular_file(with_home(output), absent))
    std::ifstream(with_home(output), std::ios::binary).read(start.data(), start.size());
  if (start == recording::kMagic)
    throw std::runtime_error("that would overwrite the recording: give " + option +
                             " another name");
}

// Call it straight after writing, while errno still has the reason.
inline void check_written(const std::ostream& out, const std::string& name) {
  if (!out)
    throw std::system_error(errno, std::generic_category(), "cannot write to " + quote(name));
}

}  // namespace simple_trace::cli
