#pragma once

#include <deque>

#include "diff/comparison.h"
#include "diff/tensors_by_size.h"

namespace simple_trace::diff {

// Judges what two runs leave behind. A tensor that is alive when tracing ends is a result, because
// the program may do anything with it, and so is the last that a run computes.
class FinalState {
 public:
  explicit FinalState(Tolerance tolerance) : tolerance_(tolerance) {}

  // Give it each node once it has been judged, and live tensors after the nodes before them.
  void add(size_t side, const Node& node, bool is_paired);
  void add(size_t side, LiveTensors live_tensors);
  // Returns a difference that no pair of calls has shown, because it comes from a call that only
  // one run made. A run that `goes_on` with more of the same work is expected to have such calls.
  std::optional<Difference> finish(const std::array<bool, 2>& goes_on, Comparison& comparison);

 private:
  struct Run {
    CallId last_call;
    StatePtr last_result;
    StatePtr last_view;  // if the run ends with one that has no counterpart
    bool is_last_paired = true;
    bool is_last_a_write = false;
    bool ends_with_error = false;
    std::deque<LiveTensors> waiting;
    LiveTensors latest;
    TensorsBySize kept;  // those of `latest`
  };

  void judge_oldest_lists();
  void mark_surviving_differences(size_t side);
  [[nodiscard]] bool keeps(size_t side, const TensorState& state) const {
    return runs_[side].kept.has(state, tolerance_);
  }
  [[nodiscard]] bool ends_with_scratch(size_t side) const;
  void note_outcome(Comparison& comparison) const;
  [[nodiscard]] std::optional<Difference> first_difference(const std::array<bool, 2>& goes_on,
                                                           Comparison& comparison) const;
  [[nodiscard]] std::vector<const TensorState*> own_results(size_t side) const;
  [[nodiscard]] std::optional<Difference> lasting_change(size_t side, Comparison& comparison) const;
  [[nodiscard]] std::optional<Difference> other_results(Comparison& comparison) const;

  Tolerance tolerance_;
  std::array<Run, 2> runs_;
  bool keeps_a_difference_ = false;
};

}  // namespace simple_trace::diff
