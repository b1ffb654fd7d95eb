#pragma once

#include <array>
#include <deque>
#include <vector>

#include "diff/comparison.h"

namespace simple_trace::diff {

// Works out how far apart the outputs of each module are. A module's output is taken to be the last
// floating-point result that it or its children compute.
class ModuleDistances {
 public:
  explicit ModuleDistances(double rtol) : rtol_(rtol) {}

  // Give it each run's nodes in order. The distance is that from the node's counterpart, which is
  // used for a module that the other run does not have under the same path.
  void add(size_t side, const Node& node, std::optional<double> distance = {},
           Symbol counterparts_module = {});
  // The calls of the first step that has a distance beyond the tolerance, or else of the step with
  // the largest distance, in the order in which they returned in run a.
  std::vector<ModuleDistance> finish();

 private:
  struct Output {
    ModuleDistance row;
    StatePtr state;
  };
  using Step = std::vector<Output>;
  struct Run {
    Output last{};
    Step step;
    std::deque<Step> finished;
  };

  static void leave_modules(Run& run, std::string_view next_module);
  void end_step(Run& run);
  void compare_oldest_steps();

  double rtol_;
  std::array<Run, 2> runs_;
  std::vector<ModuleDistance> chosen_;
  double largest_ = -1;
};

}  // namespace simple_trace::diff
