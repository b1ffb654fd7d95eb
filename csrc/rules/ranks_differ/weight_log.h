#pragma once

#include <deque>
#include <filesystem>
#include <map>

#include "check/rule.h"

namespace simple_trace::rules {

// The statistics of one rank's parameters after some of its steps, for comparison with other ranks.
struct WeightLog {
  static constexpr int64_t kBeforeAnyStep = -1;
  static bool has_room_for_a_weight(size_t weights, Coverage& coverage) {
    constexpr size_t kMostWeights = 20'000;
    return has_room(weights, kMostWeights, "parameters to compare between ranks", coverage);
  }

  // DDP's ranks, the name, the size, and how many others with those came before.
  using Key = std::tuple<uint32_t, uint32_t, int64_t, int>;
  struct Reading {
    stats::Summary stats;
    std::optional<double> gradient_norm{};
    std::shared_ptr<const Call> at{};  // null before any step
    bool bypasses_wrapper = false;
    bool may_be_meant = false;  // a difference, given what the program has done up to now
    bool follows_gap = false;
  };
  struct Weight {
    Key key;
    Symbol name;
    bool is_ddps = false;
    bool is_averaged = false;
    bool lived_to_end = false;
    std::map<int64_t, Reading> by_step{};
  };

  int rank = process::kNoRank;
  std::filesystem::path recording{};
  std::deque<Weight> weights{};
  bool splits_model = false;  // the ranks exchange activations
};

// Fills the log of one rank.
class WeightLogger final : public Rule {
 public:
  explicit WeightLogger(const Context& context);

  WeightLog log;

 private:
  struct State {
    WeightLog::Weight* weight = nullptr;
    std::optional<stats::Summary> at_start;
    uint64_t gaps = 0;  // as they were at its last step
    bool is_averaged = false;
    bool may_be_meant = false;
  };

  void computed(const Call& call);
  void gradient_arrived(model::Parameter& parameter, const TrainingEvent& seen, bool accumulated);
  void stepped(const TrainingEvent& step, std::span<const model::SteppedParameter> all);
  void backward_began(const model::BackwardPass& pass);
  void finish();
  bool meet(const model::SteppedParameter& held, State& state);

  model::ParameterSlot<State> states_;
  std::map<std::pair<uint32_t, int64_t>, int> namesakes_;
  bool reduced_in_backward_ = false;  // since the last step
  bool has_used_wrapper_ = false;
  bool has_stepped_ = false;
  int64_t updates_ = 0;  // stands for the step in a program with no optimizer
};

}  // namespace simple_trace::rules
