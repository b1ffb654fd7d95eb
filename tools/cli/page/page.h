#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <string>

#include "analysis/diff/report.h"
#include "analysis/nan/nan.h"
#include "analysis/summary/summary.h"
#include "page/norm_grid.h"
#include "recording/read/job.h"
#include "recording/read/reader.h"

namespace simple_trace::page {

// Gathers what `simple-trace report` shows. The page gets it as JSON, and lays it out itself.
class Page {
 public:
  // Its recordings follow.
  void begin_job(const recording::Job& job);
  void add_recording(recording::Reader& reader, const std::function<void()>& tick);
  void add_comparison(analysis::diff::DiffReport report) { comparison_.emplace(std::move(report)); }

  [[nodiscard]] std::string html() const;

 private:
  struct Run {
    std::filesystem::path path;
    Details details;
    bool trimmed = false;
    std::vector<std::string> warnings;
    std::vector<GapCount> gaps;
    std::set<ThreadId> threads;
    analysis::RunSummary summary{analysis::RunSummary::By::Module};
    analysis::ProcessSearches nan_searches;
    NormGrid activations{/*keeps_last=*/true};
    NormGrid gradients{/*keeps_last=*/false};

    [[nodiscard]] nlohmann::ordered_json json() const;
  };
  class Findings;

  // Recordings whose processes may have passed values to each other.
  using Group = std::vector<const Run*>;

  static void add_nan_findings(const Group& group, Findings& findings);
  void add_difference(Findings& findings) const;

  std::vector<Group> groups_;
  bool is_one_job_ = false;  // the recordings being added are one group
  std::vector<std::string> job_notes_;
  std::deque<Run> runs_;
  std::optional<analysis::diff::DiffReport> comparison_;
};

}  // namespace simple_trace::page
