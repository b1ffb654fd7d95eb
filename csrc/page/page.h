#pragma once

#include <deque>
#include <optional>
#include <string>

#include "diff/report.h"
#include "recording/read/job.h"
#include "report/json.h"

namespace simple_trace::page {

// Gathers what `simple-trace report` shows. The page gets it as JSON, and lays it out itself.
class Page {
 public:
  // So many calls take a browser well under a second to read.
  static constexpr uint64_t kMostCalls = 300'000;

  // A quiet one prints no progress and no warnings.
  explicit Page(uint64_t most_calls = kMostCalls, bool is_quiet = false)
      : most_calls_(most_calls), is_quiet_(is_quiet) {}

  void add_job(const recording::Job& job);
  void add_comparison(diff::DiffReport report) { comparison_.emplace(std::move(report)); }

  [[nodiscard]] std::string html();  // call it once, at the end

 private:
  // What it shows of one recording.
  struct Section {
    std::filesystem::path path{};
    uint64_t calls = 0;
    Json json{};  // null if it is not shown
    std::vector<Finding> failed_ops{};
    bool has_process_groups = false;
  };
  class SectionReader;

  // For recordings whose processes may have passed values to each other.
  void add_related(recording::Job job);
  std::vector<Finding> take_findings();
  // The errors that the program survived, and the ops that it is still running.
  std::vector<Finding> take_other_failures(std::span<const Finding> findings);
  [[nodiscard]] Json traces_json(std::span<const Finding> findings,
                                 std::span<const Finding> failures) const;

  uint64_t most_calls_;
  bool is_quiet_;
  std::vector<Finding> findings_;
  size_t jobs_ = 0;
  std::vector<std::string> job_notes_;
  Coverage coverage_;
  std::vector<std::string> extents_;
  std::deque<Section> sections_;
  std::optional<diff::DiffReport> comparison_;
};

}  // namespace simple_trace::page
