#include "event/source_lines.h"

#include <spdlog/fmt/fmt.h>
#include <sys/stat.h>

#include <atomic>
#include <filesystem>
#include <fstream>

#include "base/clock.h"
#include "base/text.h"
#include "recording/files/writer_info.h"

namespace simple_trace {
namespace {

constexpr uintmax_t kMaxSourceSize = 16 << 20;
constexpr char kFingerprintSign = '\n';  // no line begins with it
constexpr std::string_view kEdited =
    "(not shown, because the file has changed since the run began)";

// It is set on loading, so that a forked child has the time at which its code may have been read.
const int64_t kProcessStartNs = files::start_of_process_ns();
std::atomic<int64_t> earliest_run_ns{kProcessStartNs};

std::string fingerprint_text(std::string_view line) {
  return fmt::format("{}{:06x}", kFingerprintSign, files::hash_of(line) >> 40);
}

}  // namespace

std::vector<std::string> lines_in(const std::string& file) {
  std::vector<std::string> lines;
  // A recording may name any file, such as a pipe, which has no size.
  std::error_code error;
  if (std::filesystem::file_size(file, error) > kMaxSourceSize || error) return lines;
  std::ifstream source(file);
  for (std::string line; std::getline(source, line);) lines.emplace_back(trimmed(line));
  return lines;
}

Symbol fingerprint_of(std::optional<std::string_view> line) {
  return Symbol(line ? fingerprint_text(*line) : std::string(1, kFingerprintSign));
}

int64_t last_change_ns(const std::string& file) {
  struct stat status{};
  return stat(file.c_str(), &status) == 0 ? in_ns(status.st_ctim) : 0;
}

bool is_since_start_of_process(int64_t time_ns) {
  return time_ns >= kProcessStartNs;
}

void note_start_of_run(int64_t time_ns) {
  int64_t known = earliest_run_ns;
  while (time_ns < known && !earliest_run_ns.compare_exchange_weak(known, time_ns)) {
  }
}

std::string quoted_line(Symbol file, int line, Symbol known) {
  if (!known.empty() && !known.text().starts_with(kFingerprintSign))
    return std::string(known.text());
  const std::string path(file.text());
  const std::vector<std::string> lines = line > 0 ? lines_in(path) : std::vector<std::string>();
  if (lines.empty()) return "";
  const bool exists = line <= std::ssize(lines);
  if (known.empty() && last_change_ns(path) < earliest_run_ns) return exists ? lines[line - 1] : "";
  return exists && known.text() == fingerprint_text(lines[line - 1]) ? lines[line - 1]
                                                                     : std::string(kEdited);
}

}  // namespace simple_trace
