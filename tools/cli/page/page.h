#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "analysis/diff/diff_report.h"
#include "analysis/nan_search.h"
#include "analysis/run_summary.h"
#include "page/norm_grid.h"
#include "recording/reader.h"

namespace simple_trace::page {

// Gathers what `simple-trace report` shows. The page gets it as JSON, and lays it out itself.
class Page {
 public:
  void add_run(recording::Reader& reader, const std::function<void()>& tick);
  // Rather than one, or more than two ranks or processes of a job.
  [[nodiscard]] bool has_two_runs() const { return runs_.size() == 2; }
  void add_comparison(analysis::diff::DiffReport report) { comparison_.emplace(std::move(report)); }

  [[nodiscard]] std::string html() const;

 private:
  struct Run {
    std::filesystem::path path;
    Details details;
    int rank = process::kNoRank;
    bool trimmed = false;
    std::vector<std::string> warnings;
    std::vector<GapCount> gaps;
    std::vector<ThreadId> threads;
    analysis::RunSummary summary{analysis::RunSummary::By::Module};
    analysis::NanSearch nan_search;
    NormGrid activations{/*keeps_last=*/true};
    NormGrid gradients{/*keeps_last=*/false};

    [[nodiscard]] nlohmann::ordered_json json() const;
  };
  class Findings;

  void add_nan_findings(Findings& findings) const;
  void add_difference(Findings& findings) const;
  [[nodiscard]] bool are_ranks() const;

  std::deque<Run> runs_;
  std::optional<analysis::diff::DiffReport> comparison_;
};

}  // namespace simple_trace::page
