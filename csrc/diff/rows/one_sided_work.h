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
  OneSidedWork(size_t side, const ShapeCounts& shape_counts)
      : side_(side), shape_counts_(shape_counts) {}

  // The pool, the member and the lineage are those of the node's first result, if it has them.
  void add(const Node& node, const Pool* pool, const Pool::Member* member, Lineage& lineage);
  // The Lineage::change of the first call in that group whose rows did not agree.
  [[nodiscard]] std::optional<CallId> change_before(uint64_t group) const;

  // The first group of calls that mixes the padding at the end of rows into their real values.
  std::optional<uint64_t> first_leak;

 private:
  [[nodiscard]] bool adds_rows(const Node& node, const Pool* pool, const Pool::Member* member,
                               const Lineage& lineage) const;
  void follow_padding(const Node& node, const ShapeCounts::Group& group, Lineage& lineage);

  size_t side_;
  const ShapeCounts& shape_counts_;
  std::unordered_map<uint64_t, std::optional<CallId>> changes_;  // by group
  std::unordered_set<uint64_t> mismatched_;  // the groups in which a mismatch has begun
};

}  // namespace simple_trace::diff
