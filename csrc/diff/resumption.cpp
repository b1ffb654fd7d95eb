#include "diff/resumption.h"

#include <unordered_map>
#include <unordered_set>

#include "diff/node_stream.h"
#include "diff/similarity.h"
#include "diff/value_matches.h"

namespace simple_trace::diff {
namespace {

constexpr size_t kMaxNodesInFirstStep = 500'000;

struct Start {
  int64_t step = 0;
  std::unordered_map<uint64_t, Symbol> weights;  // their names, by hash
  std::unordered_map<uint32_t, bool> has_hash;   // for each of the names that the run uses

  void add(const TensorState& input);
  // The hashes of the weights that the other run does not begin with, as far as is known.
  [[nodiscard]] std::unordered_set<uint64_t> without(const Start& other) const;
};

// This decodes no values, so it is much quicker than reading nodes until none is left.
bool trains(const std::filesystem::path& path, const std::function<void()>& tick) {
  recording::Reader reader(path, {.wants_values = [](const Op&) { return false; }});
  for (; const recording::ReadEvent* event = reader.next(); tick())
    if (event->call->where.phase == Phase::Optimizer) return true;
  return false;
}

// Whether its hash is the one that an optimizer would have left. A linear layer reads its weight
// through a transpose, which has another.
bool has_hash_as_written(const TensorState& weight) {
  return weight.known && weight.size == weight.stored().size &&
         (weight.is_contiguous || weight.serial != 0);
}

void Start::add(const TensorState& input) {
  for (const TensorState* weight : {&input, &input.stored()}) {
    if (!input.parameter.empty()) has_hash[input.parameter.id()] |= has_hash_as_written(*weight);
    // An optimizer writes constants too, when it makes its own state.
    const bool is_constant =
        !is_distinctive(*weight) || weight->sketched().sketch == stats::Sketch{};
    if (has_hash_as_written(*weight) && !is_constant)
      weights.emplace(weight->fingerprint, input.parameter);
  }
}

std::unordered_set<uint64_t> Start::without(const Start& other) const {
  std::unordered_set<uint64_t> own;
  for (const auto& [hash, name] : weights) {
    const auto namesake = other.has_hash.find(name.id());
    const bool may_be_equal = namesake != other.has_hash.end() && !namesake->second;
    if (!other.weights.contains(hash) && !may_be_equal) own.insert(hash);
  }
  return own;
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
      if (input->trainable || input->stored().trainable) start.add(*input);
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
    const std::unordered_set<uint64_t> own = starts[resumed].without(starts[other]);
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
