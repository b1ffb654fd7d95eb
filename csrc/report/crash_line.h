#pragma once

#include <array>
#include <string_view>

#include "event/consumer.h"

namespace simple_trace {

// "a segmentation fault (SIGSEGV)"
std::string_view signal_name(int signal);

// One line about a crash, with its newline. It allocates nothing, so a signal handler can make it.
class CrashLine {
 public:
  enum class Style : uint8_t { Trace, Message, MessageWithDump };

  CrashLine(const Crash& crash, Style style);

  [[nodiscard]] std::string_view text() const { return {letters_.data(), size_}; }

 private:
  std::array<char, 1024> letters_;
  size_t size_ = 0;
};

}  // namespace simple_trace
