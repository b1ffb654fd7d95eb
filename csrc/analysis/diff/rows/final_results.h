#pragma once

#include <deque>
#include <map>

#include "analysis/diff/rows/lineage.h"
#include "analysis/diff/similarity.h"

namespace simple_trace::analysis::diff {

// Decides whether two runs of different shapes differ, by the final results that both have.
class FinalResults {
 public:
  // Differences are located in the run `smaller_side`: see Pools::smaller_side().
  FinalResults(Tolerance tolerance, size_t smaller_side)
      : tolerance_(tolerance), smaller_side_(smaller_side) {}

  // The program reads a value. `key` is 0 unless the other run reads as many at that line.
  void add_read(size_t side, const Node& node, uint64_t key);
  // A result that cannot be paired with one of the other run, so that only its rows count.
  void add_alone(size_t side, const Datum& datum);
  // Call it last, with what each run has left behind and its very last result.
  void finish(const std::array<Leftovers, 2>& leftovers, const std::array<DatumPtr, 2>& last,
              bool trains, Comparison& comparison);

 private:
  struct Read {
    DatumPtr datum;
    Maker call;
  };
  struct Alone {
    std::shared_ptr<const Parting> parting;
    uint64_t serial = 0;  // of the latest result that stems from one
  };

  void compare(const Datum& a, const Datum& b, const std::array<Maker, 2>& calls);
  void compare_leftovers(const std::array<Leftovers, 2>& leftovers,
                         const std::array<DatumPtr, 2>& last);
  void note_agreement(const Datum& a, const Datum& b);

  Tolerance tolerance_;
  size_t smaller_side_;
  std::map<uint64_t, std::array<std::deque<Read>, 2>> reads_;
  std::array<Alone, 2> alone_;
  std::optional<Parting> differing_;
  std::optional<Parting> differing_total_;
  std::array<uint64_t, 2> weights_agree_at_{};  // a serial
  bool has_agreement_ = false;
  bool ends_in_nan_ = false;
};

}  // namespace simple_trace::analysis::diff
