#include "diff/rows/pools.h"

#include <spdlog/fmt/fmt.h>

#include <bit>
#include <unordered_map>

#include "diff/rows/lineage.h"
#include "diff/rows/row_run.h"

namespace simple_trace::diff {
namespace {

void fold_into(stats::RowSums& row, const stats::Sketch& sketch) {
  for (size_t i = 0; i < sketch.size(); ++i) row[i % row.size()] += sketch[i];
}

bool is_first_gradient(const Node& node, const Lineage& lineage) {
  return node.phase == Phase::Backward && !lineage.stems_from_gradient_rows;
}

class PoolFiller {
 public:
  PoolFiller(const std::filesystem::path& path, size_t side, const ShapeCounts& shape_counts,
             const CompareOptions& options)
      : run_(path, side, shape_counts, options) {
    run_.advance();
  }

  // Adds the nodes up to the end of the optimizer's next update.
  void add_step(Pools& pools) {
    for (const uint64_t updates = run_.updates; run_.node && run_.updates == updates;
         run_.advance()) {
      add(*run_.node, pools);
      while (run_.stream.take_live_tensors(UINT64_MAX)) continue;
    }
  }
  [[nodiscard]] const RowRun& run() const { return run_; }

 private:
  void add(const Node& node, Pools& pools) {
    Pool::Member member{node.id, run_.count, 0, {}, 0, 0};
    for (const Setting& setting : node.settings) {
      if (setting.kind == Setting::Kind::Number)
        member.settings = combine(member.settings, std::bit_cast<uint64_t>(setting.number));
    }
    for (const StatePtr& input : node.inputs) {
      const auto& sketch = input->stored().sketch;
      if (input->trainable && node.step == 0 && sketch) fold_into(member.weights, *sketch);
    }
    for (size_t i = 0; i < node.results.size(); ++i) {
      Lineage lineage = derive_lineage(run_, i);
      if (lineage.begins_share && node.phase == Phase::Forward && node.results[i].state->floating)
        last_at_[node.site] = node.id;
      if (lineage.lacking_pool != 0) pools.note_missing(lineage.lacking_pool);
      if (lineage.pool != 0) {
        // How a loss weights its rows shows only in its gradient, but the user wrote the loss.
        if (const auto loss = last_at_.find(node.site);
            is_first_gradient(node, lineage) && loss != last_at_.end())
          member.call = loss->second;
        member.stems_from_rows = lineage.stems_from_rows;
        const TensorState& state = *node.results[i].state;
        stats::RowSums whole{};
        if (state.sketch) fold_into(whole, *state.sketch);
        pools.add(lineage.pool, run_.side, member,
                  state.rows ? std::span(*state.rows) : std::span(&whole, 1));
      }
      set_lineage(node, i, std::move(lineage));
    }
  }

  RowRun run_;
  std::unordered_map<const Site*, CallId> last_at_;  // the latest forward call that summed up rows
};

}  // namespace

uint64_t fill(Pools& pools, const std::array<std::filesystem::path, 2>& paths,
              const ShapeCounts& shape_counts, const CompareOptions& options,
              Comparison& comparison) {
  PoolFiller a(paths[0], 0, shape_counts, options);
  PoolFiller b(paths[1], 1, shape_counts, options);
  while (a.run().node || b.run().node) {
    if (pools.is_half_full() && a.run().node && b.run().node) {
      comparison.notes.push_back(fmt::format(
          "to save memory, rows were compared only before step {0}: to look further, record with "
          "steps={0}-",
          a.run().node->step));
      return a.run().updates;
    }
    a.add_step(pools);
    b.add_step(pools);
  }
  return UINT64_MAX;
}

}  // namespace simple_trace::diff
