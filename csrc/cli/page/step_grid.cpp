#include "page/step_grid.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace simple_trace::page {
namespace {

constexpr int64_t kMaxColumns = 120;
constexpr size_t kMaxRowsKept = 5000;
constexpr size_t kMaxRowsShown = 300;

}  // namespace

void StepGrid::add(uint64_t key, std::string_view name, int64_t step, double number) {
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

void StepGrid::widen() {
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

nlohmann::ordered_json StepGrid::json(const std::set<uint64_t>& left_out, bool sorts_by_key) const {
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

}  // namespace simple_trace::page
