#include "base/line_writer.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <spdlog/details/null_mutex.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <new>
#include <stdexcept>
#include <system_error>

#include "base/process.h"
#include "base/signals.h"
#include "base/text.h"

namespace simple_trace {
namespace {

std::mutex pipe_mutex;
// Its holder may be waiting for a slow reader, so a fork resets the mutex instead of taking it.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { new (&pipe_mutex) std::mutex; });

// A pipe keeps only short writes whole, so threads and processes lock it for each write.
class PipeLock {
 public:
  explicit PipeLock(int descriptor) : descriptor_(descriptor) { set_lock(F_WRLCK); }
  ~PipeLock() { set_lock(F_UNLCK); }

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

// spdlog's own sinks write through stdio, which splits long lines and repeats its buffer at a fork.
class WholeLineSink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  explicit WholeLineSink(std::shared_ptr<const LineWriter> writer) : writer_(std::move(writer)) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    line_.clear();
    formatter_->format(message, line_);
    writer_->write({line_.data(), line_.size()});
  }
  void flush_() override {}

  std::shared_ptr<const LineWriter> writer_;
  spdlog::memory_buf_t line_;
};

}  // namespace

bool prints_to_descriptor(Console console) {
  const PythonConsole* hooks = python_console;
  return hooks == nullptr || hooks->prints_to_descriptor(console);
}

LineWriter::LineWriter(std::shared_ptr<OwnFile> file, std::function<void(size_t)> require_room)
    : file_(std::move(file)), require_room_(std::move(require_room)) {
  file_is_pipe_ = target_of(file_->descriptor()).is_pipe;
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
  if (require_room_) require_room_(lines.size());
  if (file_) return write_to(file_->descriptor(), file_is_pipe_, lines);
  if (!to_descriptor_ && python_console.load()->write(console_, lines)) return;
  const auto target = to_descriptor_ ? console_target(console_) : std::nullopt;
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
  std::optional<PipeLock> pipe_lock;
  if (is_pipe) pipe_lock.emplace(descriptor);
  const int error = write_all(descriptor, lines);
  if (error == 0) return;
  if (signals) signals->discard();
  pipe_lock.reset();
  throw std::system_error(error, std::generic_category(), "cannot write to " + name());
}

void LineWriter::write_last_words(std::string_view lines) const noexcept {
  try {
    if (!file_ && !console_target(console_)) return;
    const HeldSignals signals;
    if (write_all(file_ ? file_->descriptor() : static_cast<int>(console_), lines) != 0)
      signals.discard();
  } catch (const std::exception&) {
    return;
  }
}

bool LineWriter::wants_colour() const {
  const char* no_colour = std::getenv("NO_COLOR");
  return to_descriptor_ && isatty(file_ ? file_->descriptor() : static_cast<int>(console_)) == 1 &&
         (no_colour == nullptr || *no_colour == '\0');
}

std::shared_ptr<spdlog::logger> make_line_logger(std::shared_ptr<const LineWriter> writer,
                                                 const std::string& pattern) {
  auto logger = std::make_shared<spdlog::logger>(
      "simple-trace", std::make_shared<WholeLineSink>(std::move(writer)));
  logger->set_pattern(pattern);
  logger->set_error_handler([](const std::string& reason) { throw std::runtime_error(reason); });
  return logger;
}

}  // namespace simple_trace
