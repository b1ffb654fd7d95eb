#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/console.h"
#include "base/own_file.h"

namespace spdlog {
class logger;
}

namespace simple_trace {

// Whether the program's own prints to `console` go to its descriptor. If not, as in a notebook,
// only Python can write there. May call into Python.
bool prints_to_descriptor(Console console);

// Writes whole lines from any thread, unbuffered, so that a crash loses none.
class LineWriter {
 public:
  LineWriter(Console console, bool to_descriptor)
      : console_(console), to_descriptor_(to_descriptor) {}
  // `require_room` is told the size of each write beforehand, and may throw.
  explicit LineWriter(std::shared_ptr<OwnFile> file, std::function<void(size_t)> require_room = {});

  // `lines` ends with a newline. Throws for a closed descriptor or pipe, or a full disk.
  void write(std::string_view lines) const;
  // For a signal handler. It takes no lock, does not call Python, and ignores any failure.
  void write_last_words(std::string_view lines) const noexcept;
  [[nodiscard]] bool wants_colour() const;

 private:
  void write_to(int descriptor, bool is_pipe, std::string_view lines) const;
  [[nodiscard]] std::string name() const;
  static bool limits_file_size();

  Console console_ = Console::Out;
  bool to_descriptor_ = true;
  std::shared_ptr<OwnFile> file_;  // in place of the console
  std::function<void(size_t)> require_room_;
  bool file_is_pipe_ = false;
  bool has_size_limit_ = limits_file_size();
};

// A logger for one thread that lays each message out by spdlog's `pattern` and gives it to `writer`
// as one line. It is outside spdlog's registry, which belongs to the user's program, and it throws
// when the writer does.
std::shared_ptr<spdlog::logger> make_line_logger(std::shared_ptr<const LineWriter> writer,
                                                 const std::string& pattern);

}  // namespace simple_trace
