#pragma once

#include <memory>
#include <string>
#include <vector>

#include "recording/write/recorder.h"

// A server may trace each request on its own. Opening a stream takes dozens of system calls, and a
// reader can hold only so many streams. So once a recording has been opened a second time, its
// recorders are kept when their threads are done with them, and carry on for whichever comes next.
// Use these under process::mutex().
namespace simple_trace::recording {

// The file counts as in use for as long as the result lives, because that holds `use`.
std::shared_ptr<Recorder> borrow_recorder(const std::shared_ptr<BlockFile>& file,
                                          std::shared_ptr<files::OutputFile> use,
                                          const ThreadId& thread, const Details& details,
                                          const std::vector<std::string>& ignored_lines);

// Closes those of one file, or with null those of all files.
void close_spare_recorders(const files::OutputFile* output_file = nullptr);

}  // namespace simple_trace::recording
