#include "sinks/line_writer.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <new>
#include <system_error>

#include "files/console.h"
#include "trace/held_signals.h"
#include "trace/process.h"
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

bool prints_to_descriptor(Console console) {
  const Host* hooks = host;
  return hooks == nullptr || hooks->prints_to_descriptor(console);
}

LineWriter::LineWriter(std::shared_ptr<files::OwnFile> file) : file_(std::move(file)) {
  file_is_pipe_ = files::target_of(file_->descriptor()).is_pipe;
}

bool LineWriter::limits_file_size() {
  rlimit size{};
  return getrlimit(RLIMIT_FSIZE, &size) == 0 && size.rlim_cur != RLIM_INFINITY;
}

std::string LineWriter::name() const {
  if (!file_) return console_ == Console::Out ? "stdout" : "stderr";
  const std::lock_guard lock(process::mutex());
  return quote(file_->path().native());
}

void LineWriter::write(std::string_view lines) const {
  if (file_) return write_to(file_->descriptor(), file_is_pipe_, lines);
  if (!to_descriptor_ && host.load()->write_to_console(console_, lines)) return;
  const auto target = to_descriptor_ ? files::console_target(console_) : std::nullopt;
  if (!target) {
    throw std::runtime_error("cannot write to " + name() +
                             ": the program has closed or replaced it; name a file with output=");
  }
  write_to(static_cast<int>(console_), target->is_pipe, lines);
}

void LineWriter::write_to(int descriptor, bool is_pipe, std::string_view lines) const {
  std::optional<HeldSignals> signals;
  if (is_pipe || has_size_limit_) signals.emplace();
  // What a C++ program has printed so far comes first.
  if (!file_ && console_ == Console::Out) (void)std::fflush(stdout);
  std::optional<PipeTurn> turn;
  if (is_pipe) turn.emplace(descriptor);
  const int error = write_all(descriptor, lines);
  if (error == 0) return;
  if (signals) signals->discard();
  turn.reset();
  throw std::system_error(error, std::generic_category(), "cannot write to " + name());
}

bool LineWriter::wants_colour() const {
  const char* no_colour = std::getenv("NO_COLOR");
  return to_descriptor_ && isatty(file_ ? file_->descriptor() : static_cast<int>(console_)) == 1 &&
         (no_colour == nullptr || *no_colour == '\0');
}

}  // namespace simple_trace
