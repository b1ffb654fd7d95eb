#include "rules/nan/unused_results.h"

#include <algorithm>

#include "model/operands.h"

namespace simple_trace::analysis {
namespace {

// From its first element to just after its last.
std::pair<double, double> extent_of(const TensorInfo& tensor) {
  double length = tensor.strides.empty() ? tensor.elements() : 1;
  for (size_t d = 0; d < tensor.strides.size(); ++d)
    length += (static_cast<double>(tensor.shape[d]) - 1) * static_cast<double>(tensor.strides[d]);
  return {tensor.offset, static_cast<double>(tensor.offset) + length};
}

}  // namespace

void UnusedResults::end(uint64_t storage) {
  if (auto entry = by_storage_.extract(storage)) ended.push_back(std::move(entry.mapped().hint));
}

void UnusedResults::note_freed(const Call& call, const Values& values) {
  if (by_storage_.empty()) [[likely]]
    return;
  for (const uint64_t storage : call.freed) end(storage);
  for (const Value& value : values) {
    // Another guard's first op on a storage calls it new too, and then reads the NaN in it.
    if (!model::has_storage(value) || !value.tensor.is_new) continue;
    const auto& summary = value.tensor.stats.summary;
    if (&values == &call.results || (summary && summary->nan == 0)) end(value.tensor.storage);
  }
}

void UnusedResults::note_inputs(const Call& call, const TaintTracker& tracker) {
  if (by_storage_.empty()) [[likely]]
    return;
  const bool looks =
      call.op->is(Op::kExamines) || call.op->has(Fact::TestsFiniteness, Fact::ReplacesData);
  if (!looks && (call.op->is(Op::kView | Op::kDelegates) || call.op->has(Fact::IgnoresValues)))
    return;
  for (const Value& argument : call.arguments) {
    const TensorInfo& tensor = argument.tensor;
    const auto found =
        model::has_storage(argument) ? by_storage_.find(tensor.storage) : by_storage_.end();
    if (found == by_storage_.end()) continue;
    const auto [first, last] = extent_of(tensor);
    const auto [first_nan, last_nan] = found->second.extent;
    if (last <= first_nan || last_nan <= first) continue;
    if (model::is_input(call, argument)) {
      if (tracker.taints_of(tensor)[kNan]) by_storage_.erase(found);
    } else if (first <= first_nan && last_nan <= last && tensor.strides.empty()) {
      end(tensor.storage);  // a server fills the same buffer for its next request
    } else {
      by_storage_.erase(found);  // this may be a repair
    }
  }
}

void UnusedResults::note_result(const Call& call, const TensorInfo& result, Taint nan) {
  // A model may be moved or cast before its weights are loaded.
  const bool moves_garbage =
      nan->origin->kind == Origin::Kind::Uninitialised &&
      call.op->has(Fact::Copies, Fact::CopiesInto, Fact::Casts, Fact::Clones);
  if (moves_garbage) return;
  if (by_storage_.size() >= kMost) {
    was_full = true;
    return;
  }
  by_storage_[result.storage] = {{.path = std::move(nan),
                                  .what = "is in a result that no later op used",
                                  .at = call.head(),
                                  .certain = false,
                                  .is_unused_result = true},
                                 extent_of(result)};
}

void UnusedResults::end_all() {
  const auto first = std::ssize(ended);
  while (!by_storage_.empty()) end(by_storage_.begin()->first);
  std::ranges::sort(ended.begin() + first, ended.end(), {}, [](const Harm& hint) {
    return std::pair(hint.path->origin->serial, UINT64_MAX - hint.at.index);
  });
}

}  // namespace simple_trace::analysis
