#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "analysis/analysis.h"
#include "diff/report.h"
#include "page/plots.h"
#include "recording/read/job.h"
#include "recording/read/reader.h"
#include "rules/error/failed_ops.h"
#include "summary/summary.h"

namespace simple_trace::page {

// Gathers what `simple-trace report` shows. The page gets it as JSON, and lays it out itself.
class Page {
 public:
  // Its recordings follow.
  void begin_job(const recording::Job& job);
  void add_recording(recording::Reader& reader, const std::function<void()>& tick);
  void add_comparison(diff::DiffReport report) { comparison_.emplace(std::move(report)); }

  [[nodiscard]] std::string html();  // call it once, at the end

 private:
  struct Run {
    std::filesystem::path path;
    Details details;
    RunSummary summary{RunSummary::By::Module};
    nlohmann::ordered_json plots;

    [[nodiscard]] nlohmann::ordered_json json() const;
  };

  // For recordings whose processes may have passed values to each other.
  void add_findings_of(const recording::Job& job);
  std::vector<Finding> take_findings();
  // The errors that the program survived, and the ops that it is still running.
  std::vector<Finding> take_other_failures(std::span<const Finding> findings);

  std::vector<Finding> findings_;
  size_t jobs_ = 0;
  analysis::FailedOps failed_ops_;
  std::vector<std::string> job_notes_;
  Coverage coverage_;
  std::vector<std::string> extents_;
  std::deque<Run> runs_;
  std::optional<diff::DiffReport> comparison_;
};

}  // namespace simple_trace::page
