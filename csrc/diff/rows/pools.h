#pragma once

#include <array>
#include <map>
#include <span>
#include <vector>

#include "diff/compare.h"
#include "diff/graph.h"
#include "diff/rows/shape_counts.h"

namespace simple_trace::diff {

// The rows of one length that one group of calls has made in each run.
struct Pool {
  // The rows of one result.
  struct Member {
    CallId call;
    uint64_t node;           // how many came before it in its run
    uint64_t settings;       // a hash
    stats::RowSums weights;  // a fingerprint of the call's, in the first step
    uint32_t first_row;
    uint32_t rows;
    uint32_t unmatched = 0;
    bool stems_from_rows = false;
    // Its rows have matches, but may stand where the other run has unmatched ones.
    bool is_doubtful = false;
    bool is_reordered = false;  // the other run has its rows in another order
    float distance = 0;         // relative, from the nearest rows in the other run
    uint64_t nearest_node = 0;  // in the other run, which has the row nearest to its last
  };
  struct Side {
    std::vector<stats::RowSums> rows;
    std::vector<Member> members;
    uint64_t unmatched = 0;
    const Member* first_unmatched = nullptr;
    size_t taken = 0;  // how many of the members have been taken

    [[nodiscard]] uint64_t row_count() const {
      return members.empty() ? 0 : members.back().first_row + members.back().rows;
    }
    // In the order in which they were added, and then null.
    const Member* take_next() { return taken < members.size() ? &members[taken++] : nullptr; }
  };

  // Rows that only the run with more of them has are no evidence, as they may be padding.
  [[nodiscard]] bool differs() const;

  std::array<Side, 2> sides;
  bool dropped = false;  // because some of its rows are missing, or to save memory
};

// Pairs the rows of two runs by their values, wherever they come in each.
class Pools {
 public:
  void add(uint64_t key, size_t side, Pool::Member member, std::span<const stats::RowSums> rows);
  // For a result that belongs in this pool, but was too large to get fingerprints.
  void note_missing(uint64_t key) { drop(pools_[key]); }
  // Whether another step of training would be likely to push earlier rows out.
  [[nodiscard]] bool is_half_full() const;
  // Call it once, after the last add().
  void match(double rtol);

  // The run that has fewer rows in most pools, so that all of them should be in the other.
  [[nodiscard]] size_t smaller_side() const { return smaller_side_; }
  // The pool in which the larger run first has an unmatched row that is not likely to be padding.
  [[nodiscard]] const Pool* first_to_differ() const { return first_to_differ_; }
  // Null if no rows were added with this key.
  Pool* find(uint64_t key);

 private:
  void drop(Pool& pool);
  void find_first_to_differ();

  std::map<uint64_t, Pool> pools_;
  size_t bytes_ = 0;
  size_t smaller_side_ = 1;
  const Pool* first_to_differ_ = nullptr;
};

// Reads both runs and puts their rows in their pools. It may stop after some steps of training, to
// save memory. It then returns how many, and otherwise UINT64_MAX.
uint64_t fill(Pools& pools, const std::array<std::filesystem::path, 2>& paths,
              const ShapeCounts& shape_counts, const CompareOptions& options,
              Comparison& comparison);

}  // namespace simple_trace::diff
