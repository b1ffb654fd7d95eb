#include "analysis/nan/loose_ends.h"

#include <algorithm>

#include "analysis/flow/operands.h"

namespace simple_trace::analysis {
namespace {

constexpr size_t kMostLooseEnds = 10'000;

}  // namespace

void LooseEnds::end(uint64_t storage) {
  if (auto entry = by_storage_.extract(storage)) ended.push_back(std::move(entry.mapped()));
}

void LooseEnds::note_freed(const Call& call, const Values& values) {
  if (by_storage_.empty()) [[likely]]
    return;
  for (const uint64_t storage : call.freed) end(storage);
  for (const Value& value : values) {
    // Another guard's first op on a storage calls it new too, and then reads the NaN in it.
    if (!flow::has_storage(value) || !value.tensor.is_new) continue;
    const auto& summary = value.tensor.figures.summary;
    if (&values == &call.results || (summary && summary->nan == 0)) end(value.tensor.storage);
  }
}

void LooseEnds::note_inputs(const Call& call, const TaintTracker& tracker) {
  if (by_storage_.empty()) [[likely]]
    return;
  const bool looks =
      call.op->is(Op::kExamines) || call.op->has(Fact::TestsFiniteness, Fact::ReplacesData);
  if (!looks && (call.op->is(Op::kView | Op::kDelegates) || call.op->has(Fact::IgnoresValues)))
    return;
  for (const Value& argument : call.arguments) {
    if (!flow::has_storage(argument)) continue;
    const TensorInfo& tensor = argument.tensor;
    if (flow::is_input(call, argument)) {
      if (tracker.taints_of(tensor)[kNan]) by_storage_.erase(tensor.storage);
    } else if (tensor.fills_storage) {
      end(tensor.storage);  // a server fills the same buffer for its next request
    } else {
      by_storage_.erase(tensor.storage);  // this may be a repair
    }
  }
}

void LooseEnds::note_result(const Call& call, const TensorInfo& result, Taint nan) {
  if (by_storage_.size() >= kMostLooseEnds) return;
  by_storage_[result.storage] = {.trail = std::move(nan),
                                 .what = "is in a result that no later op used",
                                 .at = call.head(),
                                 .certain = false,
                                 .is_loose_end = true};
}

void LooseEnds::end_all() {
  const auto first = std::ssize(ended);
  while (!by_storage_.empty()) end(by_storage_.begin()->first);
  std::ranges::sort(ended.begin() + first, ended.end(), {}, [](const Harm& hint) {
    return std::pair(hint.trail->origin->serial, UINT64_MAX - hint.at.index);
  });
}

}  // namespace simple_trace::analysis
