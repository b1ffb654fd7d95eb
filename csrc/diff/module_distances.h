#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <vector>

#include "diff/comparison.h"
#include "diff/similarity.h"

namespace simple_trace::diff {

// Works out how far apart the outputs of each module are. A module's output is taken to be the last
// floating-point result that it or its children compute.
class ModuleDistances {
 public:
  explicit ModuleDistances(double rtol) : rtol_(rtol) {}

  // Give it each run's nodes in order. The distance is that from the node's counterpart, which is
  // used for a module that the other run does not have under the same path.
  void add(size_t side, const Node& node, std::optional<double> distance = {},
           Symbol counterparts_module = {}) {
    if (largest_ > rtol_ || node.is_view() || node.reads || node.results.empty()) return;
    Run& run = runs_[side];
    const Symbol module = node.phase == Phase::Forward ? node.site->module : Symbol();
    const auto step = node.where().has_step() ? std::optional(node.step) : std::nullopt;
    if (node.step != run.last.row.step.value_or(0)) end_step(run);
    if (module != run.last.row.module) leave_modules(run, module.text());
    const StatePtr& state = node.results[0].state;
    if (!state->floating && !run.last.row.module.empty()) return;
    run.last = {{state->floating ? module : Symbol(), counterparts_module, step, distance}, state};
  }

  // The calls of the first step that has a distance beyond the tolerance, or else of the step with
  // the largest distance, in the order in which they returned in run a.
  std::vector<ModuleDistance> finish() {
    for (Run& run : runs_) end_step(run);
    while (!runs_[0].finished.empty()) compare_oldest_steps();
    return std::move(chosen_);
  }

 private:
  static constexpr size_t kMaxOutputsInStep = 5000;
  static constexpr size_t kMaxStepsWaiting = 2;

  static bool is_within(std::string_view inner, std::string_view outer) {
    return inner.starts_with(outer) && (inner.size() == outer.size() || inner[outer.size()] == '.');
  }

  // A port of a model usually has another class.
  static std::string_view without_class(Symbol module) {
    return module.text().substr(std::min(module.text().find('.'), module.text().size()));
  }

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

  static void leave_modules(Run& run, std::string_view next_module) {
    std::string_view path = run.last.row.module.text();
    for (; !path.empty() && !is_within(next_module, path);
         path = path.substr(0, path.rfind('.') == std::string_view::npos ? 0 : path.rfind('.'))) {
      run.last.row.module = Symbol(path);
      if (run.step.size() < kMaxOutputsInStep) run.step.push_back(run.last);
      run.last.row.other_module = {};
    }
    run.last.row.module = Symbol(path);
  }

  void end_step(Run& run) {
    leave_modules(run, "");
    if (!run.step.empty()) run.finished.push_back(std::exchange(run.step, {}));
    const bool both_have = !runs_[0].finished.empty() && !runs_[1].finished.empty();
    if (both_have || run.finished.size() > kMaxStepsWaiting) compare_oldest_steps();
  }

  void compare_oldest_steps() {
    std::array<Step, 2> steps;
    for (const size_t side : {0, 1}) {
      if (runs_[side].finished.empty()) continue;
      steps[side] = std::move(runs_[side].finished.front());
      runs_[side].finished.pop_front();
    }
    std::map<std::string_view, std::deque<const TensorState*>> in_b;
    for (const Output& output : steps[1])
      in_b[without_class(output.row.module)].push_back(output.state.get());
    std::vector<ModuleDistance> rows;
    double largest = -1;
    for (auto& [row, state] : steps[0]) {
      if (auto& same_path = in_b[without_class(row.module)]; !same_path.empty()) {
        if (const auto apart = distance(*state, *same_path.front()))
          row = {row.module, {}, row.step, apart};
        same_path.pop_front();
      }
      if (row.other_module == row.module) row.other_module = {};
      if (state->only_nan) row.distance.reset();
      largest = std::max(largest, row.distance.value_or(-1));
      rows.push_back(row);
    }
    if (largest_ > rtol_ || (largest <= largest_ && !chosen_.empty())) return;
    largest_ = largest;
    chosen_ = std::move(rows);
  }

  double rtol_;
  std::array<Run, 2> runs_;
  std::vector<ModuleDistance> chosen_;
  double largest_ = -1;
};

}  // namespace simple_trace::diff
