#pragma once

#include <memory>
#include <unordered_set>

#include "diff/divergence.h"
#include "diff/final_state.h"
#include "diff/named_weights.h"
#include "diff/value_matches.h"

namespace simple_trace::diff {

// Follows each difference through the later pairs, to learn whether it lasts or "heals", which
// means that agreeing successors excuse all the values that it affected: see excuses.h.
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
  // Call it after the last node. It puts the verdict in the comparison.
  void finish();

 private:
  void note_weights(TensorState& a, TensorState& b);
  void compare_inputs(const Node& a, const Node& b, bool results_agree);
  void add_differing(const Node& a, const Node& b, const std::vector<Similarity>& results);
  void add_agreeing(const Node& a, const Node& b);
  [[nodiscard]] std::vector<Similarity> compare_results(const Node& a, const Node& b) const;
  void link(const Node& a, const Node& b);
  void note_omission(const Node& a, const Node& b, Similarity worst);
  std::shared_ptr<RootCause> add_root(Difference difference, const Node& a, const Node& b);
  void settle(const RootCause& root);
  void note_distance(const Node& a, const Node& b);

  Tolerance tolerance_;
  Comparison& comparison_;
  FinalState final_state_;
  NamedWeights named_weights_{tolerance_};
  // The earliest that lasted, but perhaps only because nothing used it, or that is a minor one.
  std::optional<Difference> doubtful_;
  std::vector<std::shared_ptr<RootCause>> unsettled_;
  size_t settle_at_ = 0;
  std::vector<std::shared_ptr<RootCause>> loading_;  // since a new weight was last used
  AgreedValues agreed_;
  std::array<bool, 2> goes_on_{};
  std::unordered_set<uint64_t> paired_sources_;
  std::unordered_set<uint32_t> used_parameters_;
  uint64_t linked_ = 0;
};

}  // namespace simple_trace::diff
