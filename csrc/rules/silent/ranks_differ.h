#pragma once

#include <map>
#include <set>

#include "rules/silent/weight_log.h"

namespace simple_trace::analysis::silent {

// Finds the parameters that were equal on a job's ranks, and then are not. Each rank is compared
// with the first of its group, so memory does not grow with their number.
class Replicas {
 public:
  void add(const WeightLog& rank, Coverage& coverage);

  [[nodiscard]] size_t ranks() const { return ranks_.size(); }
  // Whether DDP owns any parameter.
  [[nodiscard]] bool has_replicas() const;
  [[nodiscard]] std::vector<Finding> findings() const;

 private:
  struct Parting {
    int64_t step;
    int rank;
    WeightLog::Reading here;
    stats::Summary there;
    std::filesystem::path recording;
    bool had_same_gradient;
    bool is_certain = false;
    bool was_equal = true;
  };
  // One parameter on the ranks of one group.
  struct Shared {
    Symbol name;
    bool is_ddps = false;
    int first_rank = 0;
    std::map<int64_t, WeightLog::Reading> on_first_rank{};
    std::optional<Parting> earliest{};
    std::vector<int> parted{};
    bool is_replica = true;  // until it differs from the start on some rank
  };

  static void compare(const WeightLog& rank, const WeightLog::Weight& weight, Shared& shared);

  std::map<WeightLog::Key, Shared> shared_;
  std::vector<const Shared*> in_order_;
  std::set<int> ranks_;
};

}  // namespace simple_trace::analysis::silent
