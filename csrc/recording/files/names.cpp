#include "recording/files/names.h"

#include <spdlog/fmt/chrono.h>
#include <spdlog/fmt/fmt.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "base/process.h"
#include "base/text.h"
#include "recording/files/writer_info.h"

namespace simple_trace::files {
namespace {

// A marker this old was left by a process that was killed while it held the lock.
constexpr int64_t kAbandonedAfterNs = 30'000'000'000;

namespace fs = std::filesystem;

// Removes ".WORD123" or ".WORD123-4" from the end, and returns the numbers.
std::optional<std::string_view> take_tag(std::string_view& name, std::string_view word) {
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos || !name.substr(dot + 1).starts_with(word)) return std::nullopt;
  const std::string_view numbers = name.substr(dot + 1 + word.size());
  if (numbers.empty() || numbers.find_first_not_of("0123456789-") != std::string_view::npos)
    return std::nullopt;
  name = name.substr(0, dot);
  return numbers;
}

}  // namespace

bool names_a_recording(std::string_view output) {
  return lowercase(trimmed(output)).ends_with(".trace");
}

FileNames::FileNames(fs::path output, std::string_view given)
    : output_(std::move(output)), are_recordings_(names_a_recording(given)) {}

FileNames FileNames::in(const fs::path& folder) const {
  FileNames moved = *this;
  moved.output_ = folder / output_.filename();
  return moved;
}

fs::path FileNames::tagged(const std::string& tag, int rank) const {
  return output_.parent_path() / (output_.stem().native() + tag +
                                  (rank == process::kNoRank ? "" : fmt::format(".rank{}", rank)) +
                                  output_.extension().native());
}

fs::path FileNames::of_rank(int rank) const {
  return tagged("", rank);
}

fs::path FileNames::of_process(int pid, int rank, int attempt) const {
  return tagged(attempt == 1 ? fmt::format(".{}", pid) : fmt::format(".{}-{}", pid, attempt), rank);
}

std::vector<FileNames::Found> FileNames::list() const {
  const std::string stem = output_.stem();
  const std::string extension = output_.extension();
  std::vector<Found> found;
  std::error_code error;
  for (fs::directory_iterator entry(output_.has_parent_path() ? output_.parent_path() : ".", error),
       end;
       !error && entry != end; entry.increment(error)) {
    if (!entry->path().filename().native().starts_with(stem)) continue;
    const std::string name = original_name(entry->path());
    if (name.size() < stem.size() + extension.size() || !name.ends_with(extension)) continue;
    std::string_view tags(name.data() + stem.size(), name.size() - stem.size() - extension.size());
    const auto rank = parse_integer(take_tag(tags, "rank").value_or(""));
    const bool has_pid = take_tag(tags, "").has_value();
    std::error_code vanished;
    if (!tags.empty() || !entry->is_regular_file(vanished)) continue;
    found.push_back({entry->path(), static_cast<int>(rank.value_or(process::kNoRank)), has_pid,
                     name != entry->path().filename()});
  }
  std::ranges::sort(found, {}, &Found::path);
  return found;
}

std::string original_name(const fs::path& path) {
  if (path.extension() != ".old") return path.filename();
  const std::string name = path.stem();
  std::string_view undated = name;
  const std::string_view date = take_tag(undated, "").value_or("");
  return date.size() >= 15 && date[8] == '-' ? std::string(undated) : name;
}

fs::path dated_name(const fs::path& original, int64_t time_ns) {
  const std::string dated = fmt::format("{}.{:%Y%m%d-%H%M%S}", original.native(),
                                        fmt::gmtime(std::time_t{time_ns / 1'000'000'000}));
  fs::path name = dated + ".old";
  for (int attempt = 2; fs::exists(name); ++attempt)
    name = fmt::format("{}-{}.old", dated, attempt);
  return name;
}

NameLock::NameLock(const std::filesystem::path& name, std::chrono::milliseconds timeout)
    : marker_(name.parent_path() /
              fmt::format(".simple-trace-{:x}", hash_of(name.filename().native()))) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  // Other errors are ignored, because the caller's next step will fail with a better message.
  while (mkdir(marker_.c_str(), 0777) != 0 && errno == EEXIST) {
    const int64_t made_ns = modified_ns(marker_);
    if (made_ns != 0 && wall_time_ns() - made_ns > kAbandonedAfterNs && rmdir(marker_.c_str()) == 0)
      continue;
    if (std::chrono::steady_clock::now() >= deadline) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  is_held_ = true;
}

NameLock::~NameLock() {
  if (is_held_) rmdir(marker_.c_str());
}

}  // namespace simple_trace::files
