#include "analysis/diff/rows/compare_rows.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "analysis/diff/module_distances.h"
#include "analysis/diff/node_stream.h"
#include "analysis/diff/rows/final_results.h"
#include "analysis/diff/rows/pools.h"

namespace simple_trace::analysis::diff {
namespace {

// Kernels add in another order when the shapes change, so rows are never equal bit for bit.
constexpr double kLeastTolerance = 1e-5;
// How long a result is watched for a use, before it counts as final.
constexpr size_t kMaxResultsWatched = 200'000;

// One reading of one run.
struct RowRun {
  RowRun(const std::filesystem::path& path, const Request& request)
      : reader(path, reading_options(/*wants_rows=*/true)), tick(request.tick) {}

  // Returns false at the end.
  bool advance() {
    const bool was_updating = node && node->phase == Phase::Optimizer;
    count += node ? 1 : 0;
    node = stream.next();
    tick();
    if (was_updating && node && node->phase != Phase::Optimizer) ++updates;
    return node.has_value();
  }

  recording::Reader reader;
  const std::function<void()>& tick;
  NodeStream stream{reader, Evidence::Hashes};
  std::optional<Node> node;
  uint64_t count = 0;    // of the nodes before this one
  uint64_t updates = 0;  // by an optimizer, likewise
};

values::RowSums folded(const values::Sketch& sketch) {
  values::RowSums row{};
  for (size_t i = 0; i < sketch.size(); ++i) row[i % row.size()] += sketch[i];
  return row;
}

bool is_first_gradient(const Node& node, const Lineage& lineage) {
  return node.phase == Phase::Backward && !lineage.stems_from_gradient_rows;
}

void note_own_rows(const Node& node, Lineage& lineage) {
  lineage.stems_from_rows = true;
  lineage.stems_from_gradient_rows = node.phase == Phase::Backward;
  lineage.indices.reset();
}

// The first reading, which puts the rows in their pools.
class Filling {
 public:
  Filling(const std::filesystem::path& path, size_t side, const Request& request)
      : run_(path, request), side_(side) {
    run_.advance();
  }

  // Adds the nodes up to the end of the optimizer's next update.
  void add_step(const Census& census, Pools& pools) {
    for (const uint64_t updates = run_.updates; run_.node && run_.updates == updates;
         run_.advance()) {
      add(*run_.node, census, pools);
      while (run_.stream.take_leftovers(UINT64_MAX)) continue;
    }
  }
  [[nodiscard]] const RowRun& run() const { return run_; }

 private:
  void add(const Node& node, const Census& census, Pools& pools) {
    if (node.phase == Phase::Forward && !node.is_view()) last_at_[node.site] = node.id;
    Pool::Member member{node.id, run_.count, 0, 0, 0, 0};
    for (const Setting& setting : node.settings) {
      if (setting.kind == Setting::Kind::Number)
        member.settings = combine(member.settings, std::bit_cast<uint64_t>(setting.number));
    }
    for (const DatumPtr& input : node.inputs) {
      if (input->trainable && node.step == 0)
        member.weights += (input->whole ? input->whole : input)->fingerprint;
    }
    for (size_t i = 0; i < node.results.size(); ++i) {
      Lineage lineage = derive_lineage(census, side_, node, i);
      if (lineage.pool != 0) {
        // How a loss weights its rows shows only in its gradient, but the user wrote the loss.
        if (const auto loss = last_at_.find(node.site);
            is_first_gradient(node, lineage) && loss != last_at_.end())
          member.call = loss->second;
        member.stems_from_rows = lineage.stems_from_rows;
        const Datum& datum = *node.results[i].datum;
        const values::RowSums whole = folded(datum.sketch.value_or(values::Sketch{}));
        pools.add(lineage.pool, side_, member,
                  datum.rows ? std::span(*datum.rows) : std::span(&whole, 1));
        note_own_rows(node, lineage);
      }
      set_lineage(node.results[i], std::move(lineage));
    }
  }

  RowRun run_;
  size_t side_;
  std::unordered_map<const Site*, CallId> last_at_;  // the latest forward call
};

// The call of the other run that had the same rows as inputs, as far as can be told.
const Pool::Member& counterpart_of(const Pool::Member& member, const Pool::Side& own, const Pool::Side& other, uint64_t nearest_node) {
  if (own.members.size() == other.members.size()) return other.members[&member - own.members.data()];
  const auto after = std::ranges::upper_bound(other.members, nearest_node, {}, &Pool::Member::node);
  const auto unmatched = std::find_if(
      after, other.members.end(), [](const Pool::Member& member) { return member.unmatched > 0; });
  if (unmatched != other.members.end()) return *unmatched;
  return after != other.members.end() ? *after : other.members.back();
}

// The second reading, which follows the unmatched rows to the final results.
class Following {
 public:
  Following(const std::filesystem::path& path, size_t side, const Request& request,
            const Census& census, Pools& pools, FinalResults& finals, Comparison& comparison)
      : run(path, request),
        side_(side),
        census_(census),
        pools_(pools),
        finals_(finals),
        comparison_(comparison) {}

  // Adds the next node, and returns false at the end. Pools hold only the first `updates` steps.
  bool add_next(uint64_t updates, ModuleDistances* modules) {
    const bool has_node = run.advance();
    while (auto newer = run.stream.take_leftovers(run.count)) {
      for (const DatumPtr& datum : leftovers.contents) finals_.add_alone(side_, *datum);
      leftovers = *std::move(newer);
    }
    if (has_node) add(*run.node, run.updates < updates, modules);
    while (watched_.size() > (has_node ? kMaxResultsWatched : 0)) stop_watching_oldest();
    return has_node;
  }

  RowRun run;
  Leftovers leftovers;
  DatumPtr last_result;
  bool trains = false;

 private:
  void add(const Node& node, bool is_pooled, ModuleDistances* modules) {
    trains |= node.phase == Phase::Backward;
    std::optional<Omission> omission = Omission::NoCounterpart;
    std::optional<double> apart;
    for (size_t i = 0; i < node.results.size(); ++i) {
      const Datum& datum = *node.results[i].datum;
      Lineage lineage = derive_lineage(census_, side_, node, i);
      Pool* pool = lineage.pool != 0 && is_pooled ? pools_.find(lineage.pool) : nullptr;
      if (pool != nullptr && pool->sides[side_].taken < pool->sides[side_].members.size()) {
        const Pool::Member& member = pool->sides[side_].members[pool->sides[side_].taken++];
        judge(node, *pool, member, lineage);
        if (i == 0) apart = member.distance;
        omission = member.unmatched > 0 && !pool->parts() ? omission : std::nullopt;
      } else if (omission) {
        omission = lineage.pool != 0 && (!is_pooled || pool != nullptr) ? Omission::TooManyRows
                   : datum.only_nan                                     ? Omission::Nan
                   : datum.uninitialised                                ? Omission::Uninitialised
                   : !datum.known                                       ? Omission::NoValues
                                                                        : *omission;
        lineage.has_matched_rows = node.op->has(Fact::Joins, Fact::Copies, Fact::Clones) &&
                                   std::ranges::any_of(node.inputs, [](const DatumPtr& input) {
                                     return lineage_of(*input).has_matched_rows;
                                   });
      }
      if (lineage.pool != 0) note_own_rows(node, lineage);
      if (node.reads && !node.inputs.empty())
        lineage.has_matched_rows = lineage_of(*node.inputs[0]).has_matched_rows;
      set_lineage(node.results[i], std::move(lineage));
    }
    if (node.reads) {
      const auto calls = census_.calls_like(node);
      finals_.add_read(side_, node, calls[0] == calls[1] ? census_.group_of(node).key : 0);
    } else if (!node.is_view() && !node.results.empty()) {
      count(omission);
      last_result = node.results[0].datum;
      // The other results of an op are mostly kept for backward, and never used otherwise.
      if (std::ranges::none_of(node.results, &Node::Result::in_place)) watch(node);
    }
    if (modules != nullptr) modules->add(0, node, apart);
  }

  void count(std::optional<Omission> omission) {
    if (omission) comparison_.omit(*omission);
    if (omission == Omission::NoCounterpart)
      ++(side_ == 0 ? comparison_.only_a : comparison_.only_b);
    if (!omission && side_ == pools_.smaller_side()) ++comparison_.pairs;
  }

  void watch(const Node& node) {
    auto& results = watched_.emplace_back();
    for (const Node::Result& result : node.results) results.push_back(result.datum);
    // Most results are used at once.
    if (watched_.size() > 1 && std::ranges::any_of(watched_.end()[-2], &Datum::used))
      watched_.erase(watched_.end() - 2);
  }

  void stop_watching_oldest() {
    if (std::ranges::none_of(watched_.front(), &Datum::used))
      finals_.add_alone(side_, *watched_.front()[0]);
    watched_.pop_front();
  }

  void judge(const Node& node, const Pool& pool, const Pool::Member& member,
             Lineage& lineage) const {
    // If a run has repeated a row in place of another, only the other run has an unmatched one.
    const bool parts = pool.parts() && (member.unmatched > 0 || pool.sides[side_].unmatched == 0);
    if (parts && !lineage.parting) {
      // A wrong position gives a row that is right for another, so it shows only where the two
      // meet.
      const bool meets =
          lineage.suspect && std::ranges::any_of(node.inputs, [](const DatumPtr& input) {
            return lineage_of(*input).stems_from_rows && !lineage_of(*input).suspect;
          });
      lineage.parting = meets ? lineage.suspect : parting_at(node, pool, member, lineage);
    } else if (!parts && member.unmatched == 0) {
      lineage.parting = nullptr;
      if (&pool == pools_.first_to_part() && side_ == pools_.smaller_side())
        lineage.suspect = parting_at(node, pool, member, lineage);
    }
    lineage.has_matched_rows = !pool.parts() || member.unmatched == 0;
    lineage.nearest_node = member.nearest_node;
  }

  [[nodiscard]] std::shared_ptr<const Parting> parting_at(const Node& node, const Pool& pool,
                                                          const Pool::Member& member,
                                                          const Lineage& lineage) const {
    const Pool::Member& other = counterpart_of(member, pool.sides[side_], pool.sides[1 - side_], lineage.nearest_node);
    using enum Difference::Kind;
    const bool other_weights =
        member.weights != other.weights && member.weights != 0 && other.weights != 0;
    Difference difference{.kind = node.draws_random_numbers ? Random
                                  : other_weights           ? Weights
                                  : member.settings != other.settings && member.call == node.id
                                      ? Argument
                                      : Rows,
                          .a = side_ == 0 ? member.call : other.call,
                          .b = side_ == 0 ? other.call : member.call,
                          .by_gradient = member.call != node.id,
                          .work = node.work(),
                          .indices = lineage.stems_from_rows ? std::nullopt : lineage.indices};
    if (member.unmatched > 0) difference.distance = member.distance;
    return std::make_shared<Parting>(
        Parting{std::move(difference), run.count, lineage.stems_from_rows});
  }

  size_t side_;
  const Census& census_;
  Pools& pools_;
  FinalResults& finals_;
  Comparison& comparison_;
  std::deque<std::vector<DatumPtr>>
      watched_;  // the results of calls that nothing may have used yet
};

// Returns how many steps of training it has added.
uint64_t fill(Pools& pools, const std::array<std::filesystem::path, 2>& paths, const Census& census,
              const Request& request, Comparison& comparison) {
  Filling a(paths[0], 0, request);
  Filling b(paths[1], 1, request);
  while (a.run().node || b.run().node) {
    if (pools.is_half_full() && a.run().node && b.run().node) {
      comparison.notes.push_back(fmt::format(
          "to save memory, rows were compared only before step {0}: to look further, record with "
          "steps={0}-",
          a.run().node->step));
      return a.run().updates;
    }
    a.add_step(census, pools);
    b.add_step(census, pools);
  }
  return UINT64_MAX;
}

}  // namespace

Comparison compare_rows(const std::array<std::filesystem::path, 2>& paths, const Census& census,
                        const Request& request) {
  Comparison comparison;
  comparison.by_rows = true;
  comparison.rtol = std::max(request.rtol, kLeastTolerance);
  Pools pools;
  const uint64_t updates = fill(pools, paths, census, request, comparison);
  pools.match(comparison.rtol);

  FinalResults finals({comparison.rtol}, pools.smaller_side());
  ModuleDistances modules(comparison.rtol);
  std::array<Following, 2> runs{Following(paths[0], 0, request, census, pools, finals, comparison),
                                Following(paths[1], 1, request, census, pools, finals, comparison)};
  // The runs are read side by side, so that few of the values that they read wait for each other.
  constexpr int kNodesInTurn = 1000;
  for (std::array ended{false, false}; !ended[0] || !ended[1];) {
    const size_t side =
        ended[0] || (!ended[1] && runs[1].run.reader.progress() < runs[0].run.reader.progress())
            ? 1
            : 0;
    ModuleDistances* wanted =
        request.by_module && side == pools.smaller_side() ? &modules : nullptr;
    for (int i = 0; i < kNodesInTurn && !ended[side]; ++i)
      ended[side] = !runs[side].add_next(updates, wanted);
  }
  finals.finish({runs[0].leftovers, runs[1].leftovers}, {runs[0].last_result, runs[1].last_result},
                runs[0].trains, comparison);
  comparison.modules = modules.finish();
  return comparison;
}

}  // namespace simple_trace::analysis::diff
