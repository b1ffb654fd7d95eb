#include "diff/resumption.h"

#include <unordered_set>

#include "diff/node_stream.h"
#include "diff/similarity.h"

namespace simple_trace::diff {
namespace {

constexpr size_t kMaxNodesInFirstStep = 500'000;

struct Start {
  int64_t step = 0;
  std::unordered_set<uint64_t> weights;  // their hashes
};

// This decodes no values, so it is much quicker than reading nodes until none is left.
bool trains(const std::filesystem::path& path, const std::function<void()>& tick) {
  recording::Reader reader(path, {.wants_values = [](const Op&) { return false; }});
  for (; const recording::ReadEvent* event = reader.next(); tick())
    if (event->call->where.phase == Phase::Optimizer) return true;
  return false;
}

// It has no weights unless the run trains.
Start start_of(const std::filesystem::path& path, Evidence evidence,
               const std::function<void()>& tick) {
  recording::Reader reader(path, reading_options());
  NodeStream nodes(reader, evidence);
  Start start;
  for (size_t count = 0; count < kMaxNodesInFirstStep; ++count, tick()) {
    const std::optional<Node> node = nodes.next();
    if (!node) break;
    start.step = node->step;
    if (node->phase == Phase::Optimizer) return start;
    for (const StatePtr& input : node->inputs) {
      const TensorState& stored = input->stored();
      if ((input->trainable || stored.trainable) && stored.known)
        start.weights.insert(stored.fingerprint);
    }
    while (nodes.take_live_tensors(UINT64_MAX)) continue;
  }
  return {};
}

// The first step that begins with most of these weights.
std::optional<int64_t> step_beginning_with(const std::unordered_set<uint64_t>& weights,
                                           const std::filesystem::path& path, Evidence evidence,
                                           const std::function<void()>& tick) {
  recording::Reader reader(
      path, {.wants_values = [](const Op& op) { return !op.is(Op::kView | Op::kAllocation); }});
  std::unordered_set<uint64_t> written;
  int64_t step = 0;
  for (; const recording::ReadEvent* event = reader.next(); tick()) {
    const Call& call = *event->call;
    if (call.where.step > step) {
      if (2 * written.size() > weights.size()) return call.where.step;
      written.clear();
      step = call.where.step;
    }
    if (call.where.phase != Phase::Optimizer) continue;
    for (const Value& result : call.results) {
      const auto hash = fingerprint_of(result.tensor.stats, evidence);
      if (result.kind == Value::Kind::Tensor && hash && weights.contains(*hash))
        written.insert(*hash);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Resumption> find_resumption(const std::array<std::filesystem::path, 2>& paths,
                                          Evidence evidence, const std::function<void()>& tick) {
  if (!trains(paths[0], tick)) return std::nullopt;
  std::array<Start, 2> starts{start_of(paths[0], evidence, tick)};
  if (starts[0].weights.empty()) return std::nullopt;
  starts[1] = start_of(paths[1], evidence, tick);
  for (const size_t resumed : {1, 0}) {
    const size_t other = 1 - resumed;
    std::unordered_set<uint64_t> own = starts[resumed].weights;
    std::erase_if(own, [&](uint64_t hash) { return starts[other].weights.contains(hash); });
    const auto step =
        own.empty() ? std::nullopt : step_beginning_with(own, paths[other], evidence, tick);
    if (!step) continue;
    Resumption found{resumed, {*step, *step}};
    found.steps[resumed] = starts[resumed].step;
    return found;
  }
  return std::nullopt;
}

}  // namespace simple_trace::diff
