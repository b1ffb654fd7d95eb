#pragma once

#include <memory>
#include <unordered_set>

#include "diff/divergence.h"
#include "diff/final_state.h"
#include "diff/similarity.h"

namespace simple_trace::diff {

// The earliest difference with each outcome.
struct Outcomes {
  std::optional<Difference> lasting;
  // It lasted too, but perhaps only because nothing used it, or else it is a minor one.
  std::optional<Difference> doubtful;
  std::optional<Difference> healed;
  std::optional<Difference> unproved;  // it reached no later result, but may not be gone
  uint64_t healed_count = 0;
  uint64_t unproved_count = 0;
};

// Follows each difference through the later pairs, to learn whether it lasts or "heals", which
// means that all the tensors that it affected are gone and later results agree.
class DifferenceTracker {
 public:
  DifferenceTracker(Tolerance tolerance, Comparison& comparison)
      : tolerance_(tolerance), comparison_(comparison), final_state_(tolerance) {}

  // Each node must be given once, in its run's order, and live tensors after the nodes before them.
  void add_pair(const Node& a, const Node& b);
  void add_unpaired(size_t side, const Node& node);
  void add_live_tensors(size_t side, LiveTensors live_tensors) {
    final_state_.add(side, std::move(live_tensors));
  }
  // Whether that run ends with work that both runs have done before, such as further steps.
  [[nodiscard]] bool goes_on(size_t side) const { return goes_on_[side]; }
  // Call it after the last node.
  Outcomes finish();

 private:
  void add_differing(const Node& a, const Node& b, const std::vector<Similarity>& results);
  [[nodiscard]] std::vector<Similarity> compare_results(const Node& a, const Node& b) const;
  void link(const Node& a, const Node& b);
  void note_omission(const Node& a, const Node& b, Similarity worst);
  std::shared_ptr<RootCause> add_root(const Difference& difference);
  void settle(const RootCause& root);
  void note_distance(const Node& a, const Node& b);

  Tolerance tolerance_;
  Comparison& comparison_;
  FinalState final_state_;
  Outcomes outcomes_;
  std::vector<std::shared_ptr<RootCause>> unsettled_;
  size_t settle_at_ = 0;
  std::array<bool, 2> goes_on_{};
  std::unordered_set<uint64_t> paired_sources_;
  uint64_t linked_ = 0;
};

}  // namespace simple_trace::diff
