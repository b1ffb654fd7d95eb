#include "recording/files/ownership.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <string_view>

namespace simple_trace::files {
namespace {

// A power cut can leave a recording's header as zeros.
bool starts_as_recording(std::istream& file) {
  std::array<char, kRecordingMagic.size()> start{};
  file.read(start.data(), start.size());
  const auto read = start.begin() + file.gcount();
  return std::equal(start.begin(), read, kRecordingMagic.begin()) ||
         std::all_of(start.begin(), read, [](char byte) { return byte == 0; });
}

// See report/text_trace.cpp and report/crash_line.cpp.
bool is_line_of_text_trace(std::string_view line) {
  return line.starts_with('[') && (line.find(" OP: ") != std::string_view::npos ||
                                   line.find("] The process ") != std::string_view::npos);
}

// See tree/layout.cpp.
bool could_be_line_of_tree(std::string_view line) {
  while (line.starts_with('[') && line.find("] ") != std::string_view::npos)
    line.remove_prefix(line.find("] ") + 2);
  constexpr std::string_view kStarts[] = {"  ",      "... ",     "step ",
                                          "forward", "backward", "optimizer"};
  return std::ranges::any_of(kStarts, [&](auto start) { return line.starts_with(start); });
}

bool has_only_trace_lines(std::istream& file, uint64_t most_bytes) {
  std::array<char, 4096> start{};
  bool has_op = false;  // without one, the lines of a tree could be anybody's
  for (uint64_t bytes = 0; bytes < most_bytes && file.peek() != EOF; bytes += file.gcount()) {
    file.get(start.data(), start.size());
    const std::string_view line(start.data(), file.gcount());
    const bool is_cut_off = file.eof() && line.starts_with('[') && bytes > 0;  // by a full disk
    const bool is_text = is_line_of_text_trace(line);
    if (!is_text && !is_cut_off && !could_be_line_of_tree(line)) return false;
    has_op |= is_text || line.find("  #", line.find("::")) != std::string_view::npos;
    bytes += line.size();
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return has_op;
}

}  // namespace

bool holds_only_a_trace(const std::filesystem::path& path, InfoPlace place, uint64_t most_bytes) {
  std::error_code unreadable;
  if (!is_regular_file(symlink_status(path, unreadable))) return false;
  if (is_empty_file(path)) return read_writer(path, place).has_value();
  std::ifstream file(path, std::ios::binary);
  return file && (place == InfoPlace::InHeader ? starts_as_recording(file)
                                               : has_only_trace_lines(file, most_bytes));
}

bool is_empty_file(const std::filesystem::path& path) {
  std::error_code absent;
  return file_size(path, absent) == 0;
}

std::filesystem::path behind_links(std::filesystem::path path) {
  constexpr int kMostLinks = 40;  // as in Linux
  std::error_code no_link;
  for (int links = 0; links < kMostLinks; ++links) {
    const std::filesystem::path target = read_symlink(path, no_link);
    if (no_link) break;
    path = path.parent_path() / target;
  }
  return path;
}

}  // namespace simple_trace::files
