#pragma once

#include <functional>
#include <map>

#include "recording/read/reader.h"

namespace simple_trace::recording {

// Reads a recording that is still being written again and again, and gives each event once.
class Follower {
 public:
  using Take = std::function<bool(const ReadEvent&)>;

  // Gives the events that are new, and returns false as soon as `take` does. Unless the writer
  // `is_running`, the calls that are open are given as unfinished.
  bool poll(const std::filesystem::path& path, bool is_running, const Take& take);

  std::set<std::string> warnings;

 private:
  struct Thread {
    uint64_t next_index = 0;
    std::vector<uint64_t> open;           // the calls that were given, and have not ended
    std::map<uint64_t, Call> unfinished;  // those of them that have outlasted a poll
  };

  static bool begin(Thread& thread, ReadEvent event, const Take& take);
  static bool end(Thread& thread, ReadEvent event, const Take& take);

  std::map<int32_t, Thread> threads_;
  std::optional<int64_t> from_ns_;
};

}  // namespace simple_trace::recording
