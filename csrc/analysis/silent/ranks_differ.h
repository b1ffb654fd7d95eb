#pragma once

#include <filesystem>
#include <map>
#include <set>

#include "analysis/silent/rule.h"

namespace simple_trace::analysis::silent {

// Finds the parameters that were equal on a job's ranks, and then are not. The ranks are read in
// turn, and each is compared with the first of its group, so memory does not grow with their
// number.
class Replicas {
 public:
  // The rule that reads one rank. It must not outlive this object.
  std::unique_ptr<Rule> follow(int rank, const std::filesystem::path& recording, Run& run);

  [[nodiscard]] size_t ranks() const { return ranks_.size(); }
  // Whether DDP owns any parameter.
  [[nodiscard]] bool has_replicas() const;
  [[nodiscard]] std::vector<Finding> findings() const;

 private:
  class RankReader;

  struct Reading {
    values::Summary figures;
    std::optional<double> gradient_norm;
  };
  struct Parting {
    int64_t step;
    int rank;
    values::Summary here;
    values::Summary there;
    Finding::Mention at;
    bool is_certain;
    bool bypasses_wrapper;
    bool had_same_gradient;
    bool was_equal = true;
  };
  // One parameter on the ranks of one group.
  struct Shared {
    Symbol name;
    bool is_ddps = false;
    int first_rank = 0;
    std::map<int64_t, Reading> on_first_rank{};  // after some of the steps; -1 is before any
    std::optional<Parting> earliest{};
    std::vector<int> parted{};
    bool is_replica = true;  // until it differs from the start on some rank
  };

  // By DDP's ranks, name, size, and how many others with those came before.
  std::map<std::tuple<uint32_t, uint32_t, int64_t, int>, Shared> shared_;
  std::vector<const Shared*> in_order_;
  std::set<int> ranks_;
};

}  // namespace simple_trace::analysis::silent
