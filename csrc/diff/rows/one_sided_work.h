#pragma once

#include <unordered_map>
#include <unordered_set>

#include "diff/rows/lineage.h"
#include "diff/rows/pools.h"

namespace simple_trace::diff {

// Follows what one run does to its rows that the other does not: ops of its own, and padding.
// Neither can be compared, but one of them may be the cause if later rows differ.
class OneSidedWork {
 public:
  explicit OneSidedWork(const RowRun& run) : run_(run) {}

  // For the run's current node. The rest are those of its first result, if it has them.
  void add(const Node& node, const Pool* pool, const Pool::Member* member, Lineage& lineage);
  // The Lineage::change of the first call in that group whose rows did not agree.
  [[nodiscard]] std::optional<CallId> change_before(uint64_t group) const;

  // The first group of calls that mixes the padding at the end of rows into their real values.
  std::optional<uint64_t> first_leak;

 private:
  [[nodiscard]] bool adds_rows(const Node& node, const Pool* pool, const Pool::Member* member,
                               const Lineage& lineage) const;
  void follow_padding(const Node& node, Lineage& lineage);

  const RowRun& run_;
  std::unordered_map<uint64_t, std::optional<CallId>> changes_;  // by group
  std::unordered_set<uint64_t> mismatched_;  // the groups in which a mismatch has begun
};

}  // namespace simple_trace::diff
