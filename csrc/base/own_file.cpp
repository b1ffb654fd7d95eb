#include "base/own_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/mix.h"
#include "base/process.h"
#include "base/signals.h"
#include "base/text.h"

namespace simple_trace {
namespace {

// We tag our descriptors by setting this signal with F_SETSIG, which distinguishes them from the
// program's. No signal is ever sent.
constexpr int kTagSignal = SIGURG;
// This is incremented just before a descriptor is tagged.
std::atomic<uint64_t> openings{0};

uint64_t identity_from(dev_t device, uint64_t inode) {
  return mix(mix(device + 1) + inode);
}

// Moves a descriptor to a high number. Linux hands out the lowest free number, so if the program
// closes ours between a check and the following write, it is unlikely to get that number for its
// own file.
int moved_high(int descriptor) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  int high = fcntl(descriptor, F_DUPFD_CLOEXEC, std::clamp<rlim_t>(limit.rlim_cur / 2, 3, 512));
  if (high < 0) high = fcntl(descriptor, F_DUPFD_CLOEXEC, 3);
  const int error = errno;
  close(descriptor);
  errno = error;
  return high;
}

// We use open file description (OFD) locks. They belong to the open file rather than to the
// process, so closing another descriptor for the same file does not release them.
struct flock lock_of_type(short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_start = INT32_MAX;
  lock.l_len = 1;
  return lock;
}

bool set_lock(int descriptor, short type) {
  struct flock lock = lock_of_type(type);
  return fcntl(descriptor, F_OFD_SETLK, &lock) == 0;
}

}  // namespace

Target target_of(int descriptor) {
  // fstat() would also ask for the file's times, which makes NFS flush all pending writes first.
  struct statx status{};
  if (statx(descriptor, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO, &status) !=
      0)
    return {};
  return {identity_from(makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_ino),
          S_ISFIFO(status.stx_mode) || S_ISSOCK(status.stx_mode)};
}

uint64_t identity_of(const std::filesystem::path& path) {
  return identity_and_size_of(path).first;
}

std::pair<uint64_t, uint64_t> identity_and_size_of(const std::filesystem::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  return {identity_from(status.st_dev, status.st_ino), status.st_size};
}

std::string start_of(const std::string& path) {
  try {
    std::string text(1024, '\0');
    text.resize(OwnFile(path, O_RDONLY).read_at(0, text.data(), text.size()));
    return text;
  } catch (const std::system_error&) {
    return {};
  }
}

OwnFile::OwnFile(std::filesystem::path path, int flags)
    : path_(std::move(path)), flags_(flags & ~(O_CREAT | O_EXCL)) {
  const int opened = open_with(flags);
  identity_ = target_of(opened).identity;
  tag_ = fcntl(opened, F_GETSIG);
  descriptor_ = opened;
}

int OwnFile::open_with(int flags) {
  const int low = ::open(path_.c_str(), flags | O_CLOEXEC | O_NOCTTY, 0666);
  const int opened = low < 0 ? low : moved_high(low);
  check(opened < 0 ? errno : 0, "cannot open ");
  ++openings;
  fcntl(opened, F_SETSIG, kTagSignal);
  return opened;
}

bool OwnFile::is_mine(int descriptor) const {
  return descriptor >= 0 && fcntl(descriptor, F_GETSIG) == tag_ &&
         target_of(descriptor).identity == identity_;
}

int OwnFile::descriptor() {
  // The tag alone is enough, unless the tracer has since opened a file that may have this number.
  const uint64_t checked = openings_when_checked_;
  const int held = descriptor_;
  if (fcntl(held, F_GETSIG) == kTagSignal && openings == checked) [[likely]]
    return held;
  if (const uint64_t now = openings; is_mine(held)) {
    openings_when_checked_ = now;
    return held;
  }
  const std::lock_guard lock(process::mutex());
  if (is_mine(descriptor_)) return descriptor_;
  // Without O_NONBLOCK, opening a pipe whose reader has gone would block the program.
  const int opened = identity_of(path_) == identity_ ? open_with(flags_ | O_NONBLOCK) : -1;
  if (!is_mine(opened)) {
    if (opened >= 0) close(opened);
    check(ENOENT, "the tracer's descriptor was closed, and it cannot find again ");
  }
  if (locked_) set_lock(opened, F_RDLCK);
  return descriptor_ = opened;
}

void OwnFile::release() {
  if (const int held = descriptor_.exchange(-1); is_mine(held)) close(held);
}

void OwnFile::check(int error, const char* doing) const {
  if (error != 0)
    throw std::system_error(error, std::generic_category(), doing + quote(path_.native()));
}

uint64_t OwnFile::size() {
  struct stat status{};
  check(fstat(descriptor(), &status) != 0 ? errno : 0, "cannot read ");
  return status.st_size;
}

size_t OwnFile::read_at(uint64_t offset, void* data, size_t bytes) {
  size_t done = 0;
  while (done < bytes) {
    const ssize_t got = pread(descriptor(), static_cast<char*>(data) + done, bytes - done,
                              static_cast<off_t>(offset + done));
    if (got == 0) break;
    check(got < 0 && errno != EINTR ? errno : 0, "cannot read ");
    done += std::max<ssize_t>(got, 0);
  }
  return done;
}

void OwnFile::write_at(uint64_t offset, const void* data, size_t bytes) {
  const HeldSignals signals;
  for (size_t done = 0; done < bytes;) {
    const ssize_t put = pwrite(descriptor(), static_cast<const char*>(data) + done, bytes - done,
                               static_cast<off_t>(offset + done));
    const int error = put < 0 && errno != EINTR ? errno : 0;
    if (error != 0) signals.discard();
    check(error, "cannot write to ");
    done += std::max<ssize_t>(put, 0);
  }
}

void OwnFile::reserve(uint64_t offset, uint64_t bytes) {
  ++resizes_;
  const HeldSignals signals;
  if (fallocate(descriptor(), 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) == 0)
    return;
  signals.discard();
  // Write zeros instead. If fallocate() failed because the disk is full, this throws that error.
  const uint64_t end = std::max(size(), offset);
  const std::string zeros(offset + bytes - std::min(end, offset + bytes), '\0');
  write_at(end, zeros.data(), zeros.size());
}

void OwnFile::resize(uint64_t bytes) {
  ++resizes_;
  check(ftruncate(descriptor(), static_cast<off_t>(bytes)) != 0 ? errno : 0, "cannot write to ");
}

bool OwnFile::lock() {
  locked_ = set_lock(descriptor(), F_RDLCK);
  return locked_ && is_locked(path_);  // some file systems accept every lock and keep none
}

void OwnFile::unlock() {
  if (std::exchange(locked_, false) && is_mine(descriptor_)) set_lock(descriptor_, F_UNLCK);
}

bool OwnFile::is_locked(const std::filesystem::path& path) {
  try {
    struct flock lock = lock_of_type(F_WRLCK);
    return fcntl(OwnFile(path, O_RDONLY | O_NONBLOCK).descriptor(), F_OFD_GETLK, &lock) == 0 &&
           lock.l_type != F_UNLCK;
  } catch (const std::system_error&) {
    return false;  // the file no longer exists, or belongs to another user
  }
}

}  // namespace simple_trace
