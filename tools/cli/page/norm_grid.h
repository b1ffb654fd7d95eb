#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <unordered_map>
#include <vector>

#include "event/call.h"

namespace simple_trace::page {

// The norms of one phase by module and step, in bounded memory: as a run grows, neighbouring steps
// are merged, keeping the largest.
class NormGrid {
 public:
  // A module's norm in a step is that of its last result, or else of its largest.
  explicit NormGrid(bool keeps_last) : keeps_last_(keeps_last) {}

  void add(const Call& call);
  // Null if it is empty. `reversed` lists the modules against the order in which they were seen.
  [[nodiscard]] nlohmann::ordered_json json(bool reversed) const;

 private:
  struct Cell {
    double earlier = -1;  // the largest of its steps before `step`
    double norm = -1;
    int64_t step = 0;
    bool non_finite = false;

    void merge(const Cell& other);
  };
  struct Row {
    Symbol module;
    std::map<int64_t, Cell> cells;  // by step / stride_
  };

  void widen();

  bool keeps_last_;
  std::vector<Row> rows_;
  std::unordered_map<uint32_t, size_t> row_of_module_;
  int64_t first_step_ = INT64_MAX;
  int64_t last_step_ = 0;
  int64_t stride_ = 1;
};

}  // namespace simple_trace::page
