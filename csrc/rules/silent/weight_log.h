#pragma once

#include <deque>
#include <filesystem>
#include <map>

#include "rules/silent/rule.h"

namespace simple_trace::analysis::silent {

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

  // The rule that fills it. That must not outlive it.
  std::unique_ptr<Rule> follow(Run& run);

  int rank = process::kNoRank;
  std::filesystem::path recording{};
  std::deque<Weight> weights{};
  bool splits_model = false;  // the ranks exchange activations
};

}  // namespace simple_trace::analysis::silent
