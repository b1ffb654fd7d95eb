#pragma once

#include <unistd.h>

#include <cstdint>
#include <iostream>
#include <utility>

#include "base/clock.h"
#include "base/messages.h"
#include "recording/read/job.h"
#include "recording/read/reader.h"
#include "report/report.h"

namespace simple_trace::cli {

// Prints the job's notes on stderr, for a command whose own output cannot include them.
inline void report_notes(const recording::Job& job) {
  for (const std::string& note : job.notes_to_print()) report("note: " + note);
}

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

// Accompanies the reading of a recording, and gives the reader's warnings at the end.
class Progress {
 public:
  // With `prints_meanwhile`, it shows no progress if stdout may be going to the same terminal.
  explicit Progress(const recording::Reader& reader, bool prints_meanwhile = false)
      : reader_(reader), line_(!(prints_meanwhile && lseek(STDOUT_FILENO, 0, SEEK_CUR) < 0)) {}
  ~Progress() {
    std::cout.flush();
    line_.erase();
    if (!warns) return;
    for (const std::string& warning : reader_.warnings(warns_of_gaps))
      report("warning: " + warning);
  }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void tick() { line_.tick(reader_); }

  bool warns = true;          // false if the recording will be read again
  bool warns_of_gaps = true;  // false if the command's own report has them

 private:
  const recording::Reader& reader_;
  ProgressLine line_;
};

}  // namespace simple_trace::cli
