#pragma once

#include <array>
#include <unordered_map>

#include "analysis/diff/graph.h"

namespace simple_trace::analysis::diff {

// Counts how often each run does each piece of work, and in which shapes. That tells whether the
// runs group their data differently, and which of their values can be expected to agree.
class Census {
 public:
  // The calls of one op by one module. They are told apart by line if both runs have that line.
  struct Group {
    uint64_t key = 0;
    bool is_in_both = false;
    bool is_by_line = false;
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
  [[nodiscard]] Tally tally_of(const Node& node, size_t result) const;
  // Of all shapes.
  [[nodiscard]] std::array<uint64_t, 2> calls_like(const Node& node) const;

 private:
  struct Entry {
    uint64_t work;
    uint64_t source;
    uint64_t shape;
    bool is_view;
    Tally tally{};
  };
  struct Totals {
    std::array<uint64_t, 2> calls{};
    std::array<bool, 2> has_own_shape{};
  };

  [[nodiscard]] uint64_t key_of(uint64_t work, uint64_t source) const;

  std::unordered_map<uint64_t, Entry> entries_;
  std::unordered_map<uint64_t, std::array<bool, 2>> sources_;
  std::unordered_map<uint64_t, Tally> tallies_;
  std::unordered_map<uint64_t, Totals> groups_;
  bool finds_other_shapes_ = false;
};

}  // namespace simple_trace::analysis::diff
