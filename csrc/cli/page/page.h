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
  void add_job(const recording::Job& job);
  void add_comparison(diff::DiffReport report) { comparison_.emplace(std::move(report)); }

  [[nodiscard]] std::string html();  // call it once, at the end

 private:
  // What it shows of one recording.
  struct Section {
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

  std::vector<Finding> findings_;
  size_t jobs_ = 0;
  std::vector<std::string> job_notes_;
  Coverage coverage_;
  std::vector<std::string> extents_;
  std::deque<Section> sections_;
  std::optional<diff::DiffReport> comparison_;
};

}  // namespace simple_trace::page
