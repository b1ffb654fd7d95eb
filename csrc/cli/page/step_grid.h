#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

namespace simple_trace::page {

// Numbers by row and step, in bounded memory: as a run grows, neighbouring steps are merged,
// keeping the largest.
class StepGrid {
 public:
  // A row's number in a step is the last that it was given, or else the largest.
  explicit StepGrid(bool keeps_last) : keeps_last_(keeps_last) {}

  // Rows with different keys may have one name. The number may be NaN or infinite.
  void add(uint64_t key, std::string_view name, int64_t step, double number);
  // Null if it is empty. Unless they are sorted, the rows are as they were first seen.
  [[nodiscard]] nlohmann::ordered_json json(const std::set<uint64_t>& left_out = {},
                                            bool sorts_by_key = false) const;

 private:
  struct Cell {
    std::optional<double> earlier;  // the largest of its steps before `step`
    std::optional<double> latest;
    int64_t step = 0;

    [[nodiscard]] std::optional<double> largest() const { return std::max(earlier, latest); }
  };
  struct Row {
    uint64_t key;
    std::string name;
    std::map<int64_t, Cell> cells;  // by step / stride_
  };

  void widen();

  bool keeps_last_;
  std::vector<Row> rows_;
  std::unordered_map<uint64_t, size_t> row_of_key_;
  int64_t first_step_ = INT64_MAX;
  int64_t last_step_ = 0;
  int64_t stride_ = 1;
};

}  // namespace simple_trace::page
