#pragma once

#include <memory>

#include "analysis/diff/graph.h"
#include "analysis/diff/similarity.h"

namespace simple_trace::analysis::diff {

// The earliest difference with each outcome.
struct Outcomes {
  std::optional<Difference> lasting;
  // It lasted too, but perhaps only because nothing used it, or else it is a minor one.
  std::optional<Difference> doubtful;
  std::optional<Difference> healed;
  uint64_t healed_count = 0;
};

struct Root;

// Follows each difference through the pairs that come after it, to learn whether it heals or lasts.
class Verdicts {
 public:
  Verdicts(Tolerance tolerance, Comparison& comparison)
      : tolerance_(tolerance), comparison_(comparison) {}

  // Each node must be given once, in its run's order.
  void add_pair(const Node& a, const Node& b);
  void add_unpaired(const Node& node);
  // Call it after the last node.
  Outcomes finish();

 private:
  void add_differing(const Node& a, const Node& b, const std::vector<Likeness>& results);
  [[nodiscard]] std::vector<Likeness> compare_results(const Node& a, const Node& b) const;
  std::shared_ptr<Root> add_root(const Difference& difference);
  void settle(const Root& root);
  void note_distance(const Node& a, const Node& b);

  Tolerance tolerance_;
  Comparison& comparison_;
  Outcomes outcomes_;
  std::vector<std::shared_ptr<Root>> unsettled_;
  size_t settle_at_ = 0;
};

}  // namespace simple_trace::analysis::diff
