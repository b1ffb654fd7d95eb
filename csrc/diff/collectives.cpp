#include "diff/compare.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

namespace simple_trace::diff {
namespace {

// Sends and receives are left out, because the two ranks rightly call different ops.
bool is_for_all_ranks(const Op& op) {
  return op.is(Op::kCollective) && op.has(Fact::ProcessGroupOp, Fact::NamesItsGroup) &&
         !op.has(Fact::Sends, Fact::Receives);
}

struct Collective {
  CallId id;
  int64_t step;
  const Op* op;
  uint64_t signature = 0;
};

Collective collective_of(const Call& call) {
  Collective collective{CallId::of(call), call.where.step, call.op};
  const bool uneven = call.op->has(Fact::UnevenAcrossRanks);
  for (const Value& argument : call.arguments) {
    uint64_t& signature = collective.signature;
    if (argument.name.text() == "root_rank") signature = combine(signature, argument.integer);
    if (argument.kind != Value::Kind::Tensor || uneven) continue;
    signature = combine(signature, argument.tensor.dtype.id());
    for (const int64_t extent : argument.tensor.shape) signature = combine(signature, extent);
  }
  return collective;
}

struct Rank {
  explicit Rank(const std::filesystem::path& path)
      : reader(path, {.wants_values = is_for_all_ranks, .ends_at_damage = true}) {}

  std::optional<Collective> next() {
    while (const recording::ReadEvent* event = reader.next()) {
      const Call& call = *event->call;
      if (event->kind != recording::ReadEvent::Kind::CallInto) continue;
      if (!first_step) first_step = call.where.step;
      if (call.depth == 0 && (!last_call || call.where.site->is_programs()))
        last_call = CallId::of(call);
      if (is_for_all_ranks(*call.op)) return collective_of(call);
    }
    return std::nullopt;
  }

  recording::Reader reader;
  std::optional<int64_t> first_step;
  std::optional<CallId> last_call;
};

void compare_in_turn(Rank& left, Rank& right, Comparison& comparison) {
  const int rank_a = left.reader.rank();
  const int rank_b = right.reader.rank();
  if (rank_a == process::kNoRank || rank_b == process::kNoRank || rank_a == rank_b) return;
  auto x = left.next();
  auto y = right.next();
  if (!left.last_call || !right.last_call) return;
  if (left.reader.trimmed() || right.reader.trimmed()) {
    const int64_t partial_step = std::max(*left.first_step, *right.first_step);
    while (x && x->step <= partial_step) x = left.next();
    while (y && y->step <= partial_step) y = right.next();
  }
  uint64_t agreed = 0;
  for (; x && y && x->op->name == y->op->name && x->signature == y->signature; ++agreed) {
    x = left.next();
    y = right.next();
  }
  const auto is_whole = [](const Rank& rank) { return rank.reader.is_whole(); };
  if ((x || y) && (x || is_whole(left)) && (y || is_whole(right))) {
    comparison.first = {.kind = DiffKind::Collective,
                        .a = x ? x->id : *left.last_call,
                        .b = y ? y->id : *right.last_call,
                        .only_a = !y,
                        .only_b = !x};
  }
  comparison.notes.push_back(fmt::format("ranks {} and {} agree on {} {} collective(s)", rank_a,
                                         rank_b, comparison.first ? "the first" : "all", agreed));
}

}  // namespace

void compare_collectives(const std::filesystem::path& a, const std::filesystem::path& b,
                         Comparison& comparison) {
  Rank left(a);
  Rank right(b);
  compare_in_turn(left, right, comparison);
  for (const Rank* rank : {&left, &right}) comparison.coverage.add(rank->reader.coverage());
}

}  // namespace simple_trace::diff
