#include "page/norm_grid.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "analysis/flow/operands.h"

namespace simple_trace::page {
namespace {

constexpr int64_t kMaxColumns = 120;
constexpr size_t kMaxRowsKept = 5000;
constexpr size_t kMaxRowsShown = 300;

}  // namespace

void NormGrid::Cell::merge(const Cell& other) {
  earlier = std::max({earlier, other.earlier, other.norm});
  non_finite |= other.non_finite;
}

void NormGrid::add(const Call& call) {
  const Symbol module = call.where.site->module;
  const auto* result = std::ranges::find_if(call.results, [](const Value& value) {
    return value.kind == Value::Kind::Tensor && value.tensor.figures.summary &&
           analysis::flow::is_floating_point(value.tensor);
  });
  if (result == call.results.end()) return;
  if (!row_of_module_.contains(module.id())) {
    if (rows_.size() == kMaxRowsKept) return;
    row_of_module_[module.id()] = rows_.size();
    rows_.push_back({module, {}});
  }
  const int64_t step = call.where.step;
  first_step_ = std::min(first_step_, step);
  last_step_ = std::max(last_step_, step);
  while (last_step_ / stride_ - first_step_ / stride_ >= kMaxColumns) widen();

  const values::Summary& summary = *result->tensor.figures.summary;
  // Some devices cannot work out every norm.
  if (std::isnan(summary.norm) && summary.nan == 0 && summary.posinf == 0) return;
  Cell& cell = rows_[row_of_module_[module.id()]].cells[step / stride_];
  if (cell.step != step) cell = {std::max(cell.earlier, cell.norm), -1, step, cell.non_finite};
  cell.norm = keeps_last_ ? summary.norm : std::max(cell.norm, summary.norm);
  // -Inf alone is mostly a mask.
  cell.non_finite |= summary.nan > 0 || summary.posinf > 0;
}

void NormGrid::widen() {
  stride_ *= 2;
  for (Row& row : rows_) {
    std::map<int64_t, Cell> wider;
    for (const auto& [column, cell] : row.cells) {
      Cell merged = cell;
      merged.merge(wider[column / 2]);
      wider[column / 2] = merged;
    }
    row.cells = std::move(wider);
  }
}

nlohmann::ordered_json NormGrid::json(bool reversed) const {
  using Json = nlohmann::ordered_json;
  if (rows_.empty()) return nullptr;
  const int64_t first_column = first_step_ / stride_;
  const size_t shown = std::min(rows_.size(), kMaxRowsShown);
  Json rows = Json::array();
  for (size_t n = 0; n < shown; ++n) {
    const size_t position = shown == 1 ? 0 : n * (rows_.size() - 1) / (shown - 1);
    const Row& row = rows_[reversed ? rows_.size() - 1 - position : position];
    Json norms(static_cast<size_t>(last_step_ / stride_ - first_column + 1), nullptr);
    for (const auto& [column, cell] : row.cells) {
      const double norm = std::max(cell.earlier, cell.norm);
      norms[column - first_column] =
          cell.non_finite || !std::isfinite(norm) ? Json("nan") : Json(norm);
    }
    rows.push_back({{"module", row.module.text()}, {"norms", std::move(norms)}});
  }
  return {{"first_step", first_column * stride_},
          {"stride", stride_},
          {"modules", rows_.size()},
          {"rows", std::move(rows)}};
}

}  // namespace simple_trace::page
