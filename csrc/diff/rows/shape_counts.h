#pragma once

#include <array>
#include <optional>
#include <unordered_map>

#include "diff/graph.h"

namespace simple_trace::diff {

// A norm or a sum changes by much less than the distance, unless all the numbers move one way.
inline constexpr double kShareThatSumsShow = 0.1;

// Counts how often each run does each piece of work, and in which shapes. That tells whether the
// runs group their data differently, and which of their values can be expected to agree.
class ShapeCounts {
 public:
  static constexpr size_t kMostEntries = 300'000;

  // The calls of one op by one module. They are told apart by line if both runs have that line.
  struct Group {
    uint64_t key = 0;
    bool is_in_both = false;
    bool is_by_line = false;
    std::array<uint64_t, 2> calls{};  // of all shapes
  };
  // Of a group's results that have one shape.
  struct Tally {
    std::array<uint64_t, 2> calls{};
    // The extremes of a hash of the inputs' shapes, which stand for the set of those.
    std::array<std::pair<uint64_t, uint64_t>, 2> inputs{{{UINT64_MAX, 0}, {UINT64_MAX, 0}}};

    [[nodiscard]] bool is_in_both() const { return calls[0] > 0 && calls[1] > 0; }
    void add(const Tally& other);
  };

  void add(size_t side, const Node& node);
  // Call it after the last node, and before the rest.
  void finish();

  // Whether much of the work that both runs do has shapes in each that it never has in the other.
  [[nodiscard]] bool finds_other_shapes() const { return finds_other_shapes_; }
  [[nodiscard]] Group group_of(const Node& node) const;
  [[nodiscard]] Tally tally_of(const Group& group, const TensorState& state, size_t result) const;
  // Whether this run's rows are longer than the other's, so that it makes more numbers in all.
  [[nodiscard]] bool has_padded_rows(size_t side, const Group& group,
                                     const TensorState& state) const;
  [[nodiscard]] CallId first_call(size_t side, uint64_t group) const;
  // If a group makes as many numbers in both runs, in other shapes, how far apart their norms or
  // sums are, relatively. That shows however the runs cut up their data, even along the last axis.
  [[nodiscard]] std::optional<double> distance_of_sums(uint64_t group) const;
  // The earliest group whose sums stand out from rounding.
  [[nodiscard]] std::optional<uint64_t> first_with_other_sums(double rtol) const;

  bool was_full = false;

 private:
  struct Sums {
    double count = 0;
    double sum = 0;
    double squares = 0;
    int64_t shortest_row = INT64_MAX;
    uint64_t first_serial = UINT64_MAX;
    CallId first_call{};

    void add(const Sums& other);
  };
  struct Entry {
    uint64_t work;
    uint64_t source;
    uint64_t shape;
    bool is_view;
    Tally tally{};
    std::array<Sums, 2> sums{};
  };
  struct Totals {
    std::array<uint64_t, 2> calls{};
    std::array<bool, 2> has_own_shape{};
    std::array<Sums, 2> sums{};
  };

  [[nodiscard]] uint64_t key_of(uint64_t work, uint64_t source) const;

  std::unordered_map<uint64_t, Entry> entries_;
  std::unordered_map<uint64_t, std::array<bool, 2>> sources_;
  std::unordered_map<uint64_t, Tally> tallies_;
  std::unordered_map<uint64_t, Totals> groups_;
  bool finds_other_shapes_ = false;
};

}  // namespace simple_trace::diff
