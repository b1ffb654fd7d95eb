#pragma once

#include <deque>
#include <span>
#include <vector>

#include "analysis/nan/search.h"
#include "recording/read/reader.h"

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

// The findings of all the processes of a job, earliest first. What one received through a
// collective is traced to the rank that sent it. Collectives are matched by their order, not by
// clocks.
std::vector<Harm> findings_across_ranks(std::span<const NanSearch* const> processes);

}  // namespace simple_trace::analysis
