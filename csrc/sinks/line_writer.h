#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "trace/destination.h"
#include "trace/host.h"

namespace simple_trace {

// Where the program's own prints to `console` go: a descriptor, or -1 if only the host can write
// there, as in a notebook. May call into Python.
int console_descriptor(Console console);

// Writes whole lines from any thread, unbuffered, so that a crash loses none.
class LineWriter {
 public:
  LineWriter(Console console, int descriptor);
  explicit LineWriter(const Destination::File& file);
  ~LineWriter();
  LineWriter(const LineWriter&) = delete;
  LineWriter& operator=(const LineWriter&) = delete;

  // `lines` ends with a newline. Throws std::system_error for a closed pipe or a full disk.
  void write(std::string_view lines) const;
  [[nodiscard]] bool wants_colour() const;

 private:
  LineWriter(std::optional<Console> console, int descriptor, std::string name);

  std::optional<Console> console_;
  int descriptor_;
  std::string name_;
  bool is_pipe_ = false;
  bool may_signal_ = false;
};

}  // namespace simple_trace
