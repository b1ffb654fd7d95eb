#pragma once

#include <filesystem>

#include "diff/compare.h"
#include "diff/node_stream.h"
#include "diff/rows/shape_counts.h"

namespace simple_trace::diff {

// One reading of a run, with the fingerprints of its rows.
struct RowRun {
  RowRun(const std::filesystem::path& path, size_t which, const ShapeCounts& counts,
         const CompareOptions& options)
      : side(which),
        shape_counts(counts),
        reader(path, reading_options(/*wants_rows=*/true)),
        tick(options.tick) {}

  // Returns false at the end.
  bool advance() {
    const bool was_updating = node && node->phase == Phase::Optimizer;
    count += node ? 1 : 0;
    node = stream.next();
    if (node) group = shape_counts.group_of(*node);
    tick();
    if (was_updating && node && node->phase != Phase::Optimizer) ++updates;
    return node.has_value();
  }

  const size_t side;
  const ShapeCounts& shape_counts;
  recording::Reader reader;
  const std::function<void()>& tick;
  NodeStream stream{reader, Evidence::Hashes};
  std::optional<Node> node;
  ShapeCounts::Group group;  // of that node
  uint64_t count = 0;        // of the nodes before this one
  uint64_t updates = 0;      // by an optimizer, likewise
};

}  // namespace simple_trace::diff
