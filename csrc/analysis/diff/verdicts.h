#pragma once

#include <memory>

#include "analysis/diff/graph.h"
#include "analysis/diff/similarity.h"

namespace simple_trace::analysis::diff {

// The first differences that were found to last, and to heal.
struct Outcomes {
  std::optional<Difference> lasting;
  // Lasting, but perhaps only because nothing needed it: never read, or a minor one.
  std::optional<Difference> doubtful;
  std::optional<Difference> healed;
  uint64_t healed_count = 0;
};

// Follows each difference through the pairs that come after it, to learn whether it heals or lasts.
// That is known when the last value that stems from it is gone, so `outcomes` must outlive the
// nodes.
class Verdicts {
 public:
  Verdicts(Tolerance tolerance, Comparison& comparison, Outcomes& outcomes)
      : tolerance_(tolerance), comparison_(comparison), outcomes_(outcomes) {}

  // Each node must be given once, in its run's order.
  void add_pair(const Node& a, const Node& b);
  void add_unpaired(const Node& node);

 private:
  void add_differing(const Node& a, const Node& b, const std::vector<Likeness>& results);
  [[nodiscard]] std::vector<Likeness> compare_results(const Node& a, const Node& b) const;
  void note_distance(const Node& a, const Node& b);

  Tolerance tolerance_;
  Comparison& comparison_;
  Outcomes& outcomes_;
};

}  // namespace simple_trace::analysis::diff
