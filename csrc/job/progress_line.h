#pragma once

#include <unistd.h>

#include <cstdint>
#include <iostream>
#include <utility>

#include "base/clock.h"
#include "recording/read/reader.h"

namespace simple_trace {

// Shows how far the reading has got on a terminal, once it has taken a second.
class ProgressLine {
 public:
  explicit ProgressLine(bool wanted) : wanted_(wanted && isatty(STDERR_FILENO) == 1) {}
  ~ProgressLine() { erase(); }
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;

  void tick(const recording::Reader& reader) {
    if (wanted_ && ++ticks_ % 4096 == 0) show(reader.progress());
  }
  void show(double share) {
    if (!wanted_ || now_ns() < next_ns_) return;
    std::cerr << "\rreading: " << static_cast<int>(100 * share) << '%' << std::flush;
    shown_ = true;
    next_ns_ = now_ns() + 200'000'000;
  }
  void erase() {
    if (std::exchange(shown_, false)) std::cerr << "\r\033[K" << std::flush;
  }

 private:
  bool wanted_;
  bool shown_ = false;
  uint64_t ticks_ = 0;
  int64_t next_ns_ = now_ns() + 1'000'000'000;
};

}  // namespace simple_trace
