#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>

#include "diff/comparison.h"
#include "event/finding.h"
#include "recording/read/whole_calls.h"

namespace simple_trace::diff {

// A comparison, with the calls that it names read in full.
struct DiffReport {
  DiffReport(Comparison found, const std::filesystem::path& a, const std::filesystem::path& b);

  // It has calls only if there is a first difference. Otherwise it says how far the runs agree.
  [[nodiscard]] Finding finding(bool by_module = false) const;
  [[nodiscard]] std::string json(bool by_module = false) const;
  [[nodiscard]] nlohmann::ordered_json modules_json() const;

  Comparison comparison;
  std::array<std::filesystem::path, 2> paths;
  // The calls of the first difference, if there is one.
  std::vector<recording::Excerpt> sides;
};

}  // namespace simple_trace::diff
