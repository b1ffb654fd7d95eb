#pragma once

#include <unistd.h>

#include <iostream>

#include "base/messages.h"
#include "job/progress_line.h"
#include "recording/read/job.h"
#include "recording/read/reader.h"
#include "report/report.h"

namespace simple_trace::cli {

// Prints the job's notes on stderr, for a command whose own output cannot include them.
inline void report_notes(const recording::Job& job) {
  for (const std::string& note : job.notes_to_print()) report("note: " + note);
}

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
