#pragma once

#include <deque>
#include <map>

#include "diff/rows/lineage.h"
#include "diff/similarity.h"

namespace simple_trace::diff {

// Decides whether two runs of different shapes differ, by the final results that both have.
class FinalResults {
 public:
  // How a run ends.
  struct End {
    LiveTensors live_tensors{};
    StatePtr last_result{};
    bool trains = false;
  };

  // Differences are located in the run `smaller_side`: see Pools::smaller_side().
  FinalResults(const ShapeCounts& shape_counts, Tolerance tolerance, size_t smaller_side)
      : shape_counts_(shape_counts), tolerance_(tolerance), smaller_side_(smaller_side) {}

  void add_read(const RowRun& run);
  // For a result that cannot be paired with one of the other run, so that only its rows count.
  // Returns whether those show that it agrees.
  bool add_alone(size_t side, const TensorState& state);
  // For indices that an op such as argmax has chosen. If they agree, its input still may not.
  void add_choice(const RowRun& run, const TensorState& choice);
  void finish(const std::array<End, 2>& ends, Comparison& comparison);
  // Once it has finished, where the runs differ.
  [[nodiscard]] const std::optional<RowMismatch>& differing() const { return differing_; }

 private:
  struct Read {
    StatePtr state;
    Producer call;
  };
  // The numbers that a run has read at one line, and that could not be compared one by one.
  struct Series {
    Producer call{};
    double count = 0;
    double sum = 0;
    double weights = 0;
    double weighted_sum = 0;
  };
  struct Run {
    std::shared_ptr<const RowMismatch> mismatch;  // the earliest behind an unpaired result
    uint64_t mismatch_at = 0;                     // the serial of the latest such result
    uint64_t agreed_at = 0;  // that of the latest that shows that earlier rows do not matter
    std::optional<Producer> unchecked{};  // a result of which nothing can be said
    std::optional<CallId> change{};       // the first Lineage::change that has reached a result
    bool has_own_results = false;
    std::map<uint64_t, Series> series{};
  };

  // Returns whether they agree.
  bool compare(const std::array<Read, 2>& results, bool are_read);
  // Returns whether the result stems from rows that differ.
  bool note_mismatch(size_t side, const TensorState& state);
  // For a result that is not compared whole.
  void note_change(size_t side, const TensorState& state);
  void compare_ends(const std::array<End, 2>& ends);
  void note_agreement(const TensorState& a, const TensorState& b);
  void note_difference(const std::array<Read, 2>& results, bool is_total);
  void add_to_series(size_t side, const Read& read);
  void compare_series();
  void note_doubts(const std::array<End, 2>& ends, Comparison& comparison) const;

  const ShapeCounts& shape_counts_;
  Tolerance tolerance_;
  size_t smaller_side_;
  std::map<uint64_t, std::array<std::deque<Read>, 2>> waiting_;  // by group
  std::array<Run, 2> runs_;
  std::optional<RowMismatch> differing_;
  std::optional<RowMismatch> differing_total_;
  std::optional<RowMismatch> reordering_;
  bool is_order_restored_ = false;
  bool has_difference_ = false;  // in the final results themselves
  bool has_agreement_ = false;
  bool weights_agree_ = false;
  bool ends_in_nan_ = false;
};

}  // namespace simple_trace::diff
