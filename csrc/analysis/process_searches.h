#pragma once

#include <deque>

#include "analysis/nan_search.h"
#include "recording/read_event.h"

namespace simple_trace::analysis {

// A search for NaN for each process in one recording. Workers take over each other's files, and one
// process's storages mean nothing in another.
class ProcessSearches {
 public:
  void add(const recording::ReadEvent& event);
  void finish();

  // Those that met any NaN or Inf, and the last.
  [[nodiscard]] const std::deque<NanSearch>& all() const { return searches_; }

 private:
  std::deque<NanSearch> searches_;
  int32_t pid_ = 0;
};

}  // namespace simple_trace::analysis
