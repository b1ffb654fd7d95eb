#include "sinks/line_writer.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <new>
#include <system_error>

#include "trace/held_signals.h"
#include "trace/spelling.h"

namespace simple_trace {
namespace {

std::mutex pipe_mutex;
// Its holder may be waiting for a slow reader, so a fork does not wait for it.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { new (&pipe_mutex) std::mutex; });

// A pipe keeps only short writes whole, so threads and processes take turns at it.
class PipeTurn {
 public:
  explicit PipeTurn(int descriptor) : descriptor_(descriptor) { set_lock(F_WRLCK); }
  ~PipeTurn() { set_lock(F_UNLCK); }
  PipeTurn(const PipeTurn&) = delete;
  PipeTurn& operator=(const PipeTurn&) = delete;

 private:
  void set_lock(short type) const {
    struct flock lock{};
    lock.l_type = type;
    while (fcntl(descriptor_, F_SETLKW, &lock) != 0 && errno == EINTR) {
    }
  }

  std::lock_guard<std::mutex> among_threads_{pipe_mutex};
  int descriptor_;
};

// Returns 0 or the error's number.
int write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(descriptor, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd writable{.fd = descriptor, .events = POLLOUT, .revents = 0};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

}  // namespace

int console_descriptor(Console console) {
  const Host* hooks = host;
  return hooks != nullptr ? hooks->console_descriptor(console) : static_cast<int>(console);
}

LineWriter::LineWriter(Console console, int descriptor)
    : LineWriter(console, descriptor, console == Console::Out ? "stdout" : "stderr") {}

LineWriter::LineWriter(const Destination::File& file)
    : LineWriter(std::nullopt, file.descriptor, quote(file.path.native())) {}

LineWriter::LineWriter(std::optional<Console> console, int descriptor, std::string name)
    : console_(console), descriptor_(descriptor), name_(std::move(name)) {
  struct stat status{};
  is_pipe_ =
      fstat(descriptor_, &status) == 0 && (S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode));
  rlimit size{};
  may_signal_ = is_pipe_ || (getrlimit(RLIMIT_FSIZE, &size) == 0 && size.rlim_cur != RLIM_INFINITY);
}

LineWriter::~LineWriter() {
  if (!console_) close(descriptor_);
}

void LineWriter::write(std::string_view lines) const {
  if (console_ && descriptor_ < 0) return host.load()->write_to_console(*console_, lines);

  std::optional<HeldSignals> signals;
  if (may_signal_) signals.emplace();
  // What a C++ program has printed so far comes first.
  if (console_ == Console::Out) (void)std::fflush(stdout);
  std::optional<PipeTurn> turn;
  if (is_pipe_) turn.emplace(descriptor_);
  if (const int error = write_all(descriptor_, lines); error != 0) {
    if (signals) signals->discard();
    throw std::system_error(error, std::generic_category(), "cannot write to " + name_);
  }
}

bool LineWriter::wants_colour() const {
  const char* no_colour = std::getenv("NO_COLOR");
  return isatty(descriptor_) == 1 && (no_colour == nullptr || *no_colour == '\0');
}

}  // namespace simple_trace
