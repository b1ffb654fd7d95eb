#include "trace/destination.h"

#include <fcntl.h>
#include <spdlog/fmt/fmt.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <system_error>

#include "trace/process.h"
#include "trace/spelling.h"

namespace simple_trace {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxOwnersLength = 2048;

// A device, a pipe, or a name for a descriptor that is already open, such as /dev/stdout.
bool is_stream(const fs::path& path) {
  std::error_code unreadable;
  const std::string& text = path.native();
  return fs::is_other(path, unreadable) || text.starts_with("/dev/std") ||
         text.starts_with("/dev/fd/") || text.starts_with("/proc/self/fd/");
}

fs::path resolve(const std::string& output) {
  const char* home = std::getenv("HOME");
  // No shell expands the tilde in SIMPLE_TRACE=norms,output=~/trace.txt.
  const fs::path path =
      output.starts_with("~/") && home != nullptr ? home + output.substr(1) : output;
  std::error_code error;
  const fs::path resolved =
      is_stream(path) ? path : fs::weakly_canonical(fs::absolute(path), error);
  return error ? fs::absolute(path) : resolved;
}

void check_writable(const fs::path& path) {
  const auto refuse = [&](const std::string& reason) {
    throw std::invalid_argument(
        fmt::format("cannot write the trace to {}: {}", quote(path.native()), reason));
  };
  std::error_code error;
  if (fs::is_directory(path, error) || !path.has_filename()) {
    refuse("it is a folder; name a file in it");
  }
  if (error == std::errc::filename_too_long) refuse("the name is too long; shorten it");
  // A trailing slash makes access() fail for a parent that is a plain file.
  const fs::path target = is_stream(path) ? path : path.parent_path() / "";
  if (access(target.c_str(), W_OK) == 0) return;
  refuse(errno == ENOENT ? "its folder does not exist; create it or choose another path"
                         : std::generic_category().message(errno) + "; choose another path");
}

// The ancestor of the same rank that named `path` first, or else this process, which then leaves
// word for its descendants.
int find_owner(const fs::path& path, int rank) {
  const char* inherited = std::getenv(Destination::kOwnersVariable);
  std::string owners = inherited != nullptr ? inherited : "";
  // A launcher has no RANK, so even the only rank of a job owns its path.
  const char* launched = std::getenv("RANK");
  const std::string claim = fmt::format("{}:{}:{}", path.native(), rank, launched != nullptr);
  const std::string key = fmt::format(" {:x}=", std::hash<std::string>{}(claim));
  if (const size_t at = owners.find(key); at != std::string::npos) {
    return static_cast<int>(std::strtol(owners.c_str() + at + key.size(), nullptr, 10));
  }
  owners += key + std::to_string(getpid());
  if (owners.size() > kMaxOwnersLength) owners.erase(0, owners.find(' ', kMaxOwnersLength / 2));
  setenv(Destination::kOwnersVariable, owners.c_str(), 1);
  return getpid();
}

// Each writer holds a lock on its file for as long as it has it open.
struct flock writer_lock() {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = INT32_MAX;
  lock.l_len = 1;
  return lock;
}

bool has_living_writer(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return false;
  struct flock lock = writer_lock();
  const bool locked = fcntl(descriptor, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  close(descriptor);
  return locked;
}

// Processes that start together take turns at choosing their files.
class FolderTurn {
 public:
  explicit FolderTurn(const fs::path& folder)
      : descriptor_(::open(folder.c_str(), O_RDONLY | O_CLOEXEC)) {
    // The wait is bounded, since another program may lock the folder for its own ends.
    for (int tries = 0; tries < 200; ++tries) {
      if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) break;
      usleep(1000);
    }
  }
  ~FolderTurn() { close(descriptor_); }
  FolderTurn(const FolderTurn&) = delete;
  FolderTurn& operator=(const FolderTurn&) = delete;

 private:
  int descriptor_;
};

Destination::File open_file(const fs::path& path, int flags) {
  const int descriptor = ::open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot open " + quote(path.native()));
  }
  return {descriptor, path};
}

}  // namespace

Destination& Destination::named(const std::string& output) {
  static auto& all = *new std::map<std::string, Destination>;
  if (output.empty() || output == "stdout") {
    return all.try_emplace("stdout", Destination(Console::Out)).first->second;
  }
  if (output == "stderr") return all.try_emplace(output, Destination(Console::Err)).first->second;
  const fs::path path = resolve(output);
  check_writable(path);
  return all.try_emplace(path.native(), Destination(path)).first->second;
}

Destination::Destination(fs::path path) : path_(std::move(path)), owner_rank_(process::rank()) {
  owner_pid_ = find_owner(path_, owner_rank_);
}

fs::path Destination::path_with(const std::string& tag) const {
  return path_.parent_path() / (path_.stem().native() + "." + tag + path_.extension().native());
}

Destination::File Destination::open(int flags, int rank) {
  if (is_stream(path_)) return open_file(path_, flags);

  const FolderTurn turn(path_.parent_path());
  if (opened_by_pid_ != getpid() || opened_for_rank_ != rank) {
    if (rank != owner_rank_) owner_pid_ = find_owner(path_, rank);
    owner_rank_ = rank;
    opened_path_ = rank == process::kNoRank ? path_ : path_with(fmt::format("rank{}", rank));
    if (owner_pid_ != getpid() || has_living_writer(opened_path_)) {
      opened_path_ = path_with(std::to_string(getpid()));
    }
    if (fs::exists(opened_path_)) fs::rename(opened_path_, opened_path_.native() + ".old");
    opened_by_pid_ = getpid();
    opened_for_rank_ = rank;
  }
  File file = open_file(opened_path_, flags | O_CREAT);
  const struct flock lock = writer_lock();
  fcntl(file.descriptor, F_SETLK, &lock);  // a file system without locks only loses this check
  return file;
}

}  // namespace simple_trace
