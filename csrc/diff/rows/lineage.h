#pragma once

#include <optional>

#include "diff/comparison.h"
#include "diff/excuses.h"
#include "diff/rows/row_run.h"

namespace simple_trace::diff {

// A call that made rows which the other run lacks.
struct RowMismatch {
  Difference difference;
  uint64_t node;       // how many came before it in its run
  uint64_t group = 0;  // see ShapeCounts::Group
  bool stems_from_rows = false;
  bool is_cause_hidden = false;  // it has inputs that the run computed, but that were not compared
  bool is_collapse = false;      // its pool does not differ: the smaller run only repeats rows
  bool stems_from_module = false;
  // By an agreeing successor in a forward pass, and no later one has differed there.
  mutable bool is_excused = false;
};

// How a value of one run stands to the other run, if the two group their data differently.
struct Lineage {
  // For a value that sums up one group of the data, such as a micro-batch's loss or gradient: the
  // fraction of the run's groups that have gone into it. Only equal fractions can agree.
  double share = 0;
  bool begins_share = false;  // its own call did the summing
  double weight = 0;          // how much such a value sums up, as a weight for a mean of means
  bool is_total = false;      // the program itself has added up such values
  bool regrouped = false;     // it stems from work that the runs group differently
  // The group of calls that made it. A call that only one run makes, such as the joining of chunks,
  // passes on that of its input.
  uint64_t origin = 0;
  bool is_made_alike = false;  // its own call is made as often in the other run, in that shape
  uint64_t pool = 0;           // where its rows go, or 0 if they cannot be expected to agree
  uint64_t lacking_pool = 0;   // where they would go, if they had fingerprints
  bool stems_from_rows = false;
  bool stems_from_gradient_rows = false;
  std::optional<Difference::Indices> indices{};  // the integers that it was computed from

  // The rest is known once the rows have been matched.
  bool has_matched_rows = false;
  // The other run has none of its rows, which padding cannot explain.
  bool has_no_counterpart = false;
  Producer last_agreement{};  // its latest ancestor whose rows agree
  uint64_t nearest_node = 0;  // see Pool::Member; that of its latest ancestor with rows
  std::shared_ptr<const RowMismatch> mismatch{};  // the earliest that it stems from
  // The most that its agreement could prove about that: see proof_by(). What a reduction has pooled
  // stays pooled, so each path counts by its weakest call.
  Proof proof = Proof::Complete;
  bool may_be_rounding = false;  // its rows have never differed by more than rounding can
  // The latest call in Pools::first_to_differ() whose rows the other run has too, though perhaps at
  // other positions.
  std::shared_ptr<const RowMismatch> suspect{};
  // The call since which its rows have been in another order than in the other run.
  std::shared_ptr<const RowMismatch> reordering{};
  // The first call since its rows last agreed that only this run made, and that changed them.
  std::optional<CallId> change{};
  // One that changed integers which both runs then went on to use. Rows that agree do not clear it,
  // since a wrong position gives the right rows of another.
  std::optional<CallId> change_of_integers{};
  // The other run lacks some rows of its latest ancestors that have any.
  bool has_extra_rows = false;
  bool has_filled_padding = false;  // its rows end in padding that is no longer zero

  // Whether that value, which has this lineage, would excuse its mismatch by agreeing in detail.
  [[nodiscard]] bool could_excuse(const TensorState& state) const {
    return mismatch &&
           (proof > Proof::Partial || (may_be_rounding && state.floating && state.size > 1));
  }
};

// Its own or, for a view that has none, that of its storage.
const Lineage& lineage_of(const TensorState& state);
// The lineage of one of the current node's results, before its own rows are looked at.
Lineage derive_lineage(const RowRun& run, size_t result);
// Call it once they have been.
void set_lineage(const Node& node, size_t position, Lineage lineage);

}  // namespace simple_trace::diff
