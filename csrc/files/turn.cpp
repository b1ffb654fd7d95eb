#include "files/turn.h"

#include <spdlog/fmt/fmt.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "files/liveness.h"

namespace simple_trace::files {
namespace {

// A marker this old was left by a process that was killed during its turn.
constexpr int64_t kAbandonedAfterNs = 30'000'000'000;

}  // namespace

Turn::Turn(const std::filesystem::path& name, std::chrono::milliseconds patience)
    : marker_(name.parent_path() /
              fmt::format(".simple-trace-{:x}", hash_of(name.filename().native()))) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  // Other errors are ignored, because the caller's next step will fail with a better message.
  while (mkdir(marker_.c_str(), 0777) != 0 && errno == EEXIST) {
    const int64_t made_ns = modified_ns(marker_);
    if (made_ns != 0 && wall_time_ns() - made_ns > kAbandonedAfterNs && rmdir(marker_.c_str()) == 0)
      continue;
    if (std::chrono::steady_clock::now() >= deadline) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  has_come_ = true;
}

Turn::~Turn() {
  if (has_come_) rmdir(marker_.c_str());
}

}  // namespace simple_trace::files
