#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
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
  void add(uint64_t key, std::string_view name, int64_t step, double number) {
    if (!row_of_key_.contains(key)) {
      if (rows_.size() == kMaxRowsKept) return;
      row_of_key_[key] = rows_.size();
      rows_.push_back({key, std::string(name), {}});
    }
    first_step_ = std::min(first_step_, step);
    last_step_ = std::max(last_step_, step);
    while (last_step_ / stride_ - first_step_ / stride_ >= kMaxColumns) widen();

    Cell& cell = rows_[row_of_key_[key]].cells[step / stride_];
    if (cell.step != step) cell = {cell.largest(), std::nullopt, step};
    // Infinity stands for NaN too, and nothing later hides it.
    if (!std::isfinite(number))
      cell.earlier = HUGE_VAL;
    else
      cell.latest = keeps_last_ ? number : std::max(cell.latest, std::optional(number));
  }

  // Null if it is empty. Unless they are sorted, the rows are as they were first seen.
  [[nodiscard]] nlohmann::ordered_json json(const std::set<uint64_t>& left_out = {},
                                            bool sorts_by_key = false) const {
    using Json = nlohmann::ordered_json;
    std::vector<const Row*> kept;
    for (const Row& row : rows_) {
      if (!left_out.contains(row.key)) kept.push_back(&row);
    }
    if (kept.empty()) return nullptr;
    if (sorts_by_key) std::ranges::sort(kept, {}, &Row::key);
    const int64_t first_column = first_step_ / stride_;
    const size_t shown = std::min(kept.size(), kMaxRowsShown);
    Json rows = Json::array();
    for (size_t n = 0; n < shown; ++n) {
      const Row& row = *kept[shown == 1 ? 0 : n * (kept.size() - 1) / (shown - 1)];
      Json numbers(static_cast<size_t>(last_step_ / stride_ - first_column + 1), nullptr);
      for (const auto& [column, cell] : row.cells) {
        const double number = cell.largest().value_or(0);
        numbers[column - first_column] = std::isfinite(number) ? Json(number) : Json("nan");
      }
      rows.push_back({{"name", row.name}, {"values", std::move(numbers)}});
    }
    return {{"first_step", first_column * stride_},
            {"stride", stride_},
            {"all_rows", kept.size()},
            {"rows", std::move(rows)}};
  }

 private:
  static constexpr int64_t kMaxColumns = 120;
  static constexpr size_t kMaxRowsKept = 5000;
  static constexpr size_t kMaxRowsShown = 300;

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

  void widen() {
    stride_ *= 2;
    for (Row& row : rows_) {
      std::map<int64_t, Cell> wider;
      for (const auto& [column, cell] : row.cells) {
        Cell& merged = wider[column / 2];
        merged = {std::max(merged.largest(), cell.earlier), cell.latest, cell.step};
      }
      row.cells = std::move(wider);
    }
  }

  bool keeps_last_;
  std::vector<Row> rows_;
  std::unordered_map<uint64_t, size_t> row_of_key_;
  int64_t first_step_ = INT64_MAX;
  int64_t last_step_ = 0;
  int64_t stride_ = 1;
};

}  // namespace simple_trace::page
