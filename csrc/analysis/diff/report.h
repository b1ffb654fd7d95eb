#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>

#include "analysis/diff/graph.h"
#include "event/finding.h"
#include "recording/read/whole_calls.h"

namespace simple_trace::analysis::diff {

// A comparison, with the calls that it names read in full.
struct DiffReport {
  DiffReport(Comparison found, const std::filesystem::path& a, const std::filesystem::path& b,
             double tolerance);

  // It has calls only if there is a first difference. Otherwise it says how far the runs agree.
  [[nodiscard]] Finding finding() const;
  [[nodiscard]] std::string json() const;

  Comparison comparison;
  double rtol;
  std::array<std::filesystem::path, 2> paths;
  // The calls of the first difference or, if there is none, of the first that healed. It may be
  // empty.
  std::vector<recording::Excerpt> sides;
};

}  // namespace simple_trace::analysis::diff
