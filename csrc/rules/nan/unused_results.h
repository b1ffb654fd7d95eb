#pragma once

#include <algorithm>
#include <vector>

#include "model/operands.h"
#include "rules/nan/taint_tracker.h"

namespace simple_trace::rules::nan {

// Finds results with NaN that no op goes on to use. The program may still read them through a
// pointer, as C++ programs do, which the tracer cannot see.
class UnusedResults {
 public:
  static constexpr size_t kMost = 10'000;

  explicit UnusedResults(model::Storages& storages)
      : waiting_(storages, {.on_release = [this](Waiting& waiting, const TensorInfo* argument) {
                   // Another guard's first op on a storage calls it new too, and then reads the NaN
                   // in it.
                   if (argument != nullptr &&
                       !(argument->stats.summary && argument->stats.summary->nan == 0))
                     return true;
                   ended.push_back(std::move(waiting.hint));
                   return false;
                 }}) {}

  // For the program's calls that have returned: before and after their results get their taints.
  void note_inputs(const Call& call, const TaintTracker& tracker) {
    if (waiting_.empty()) [[likely]]
      return;
    const bool looks =
        call.op->is(Op::kExamines) || call.op->has(Fact::TestsFiniteness, Fact::ReplacesData);
    if (!looks && (call.op->is(Op::kView | Op::kDelegates) || call.op->has(Fact::IgnoresValues)))
      return;
    for (const Value& argument : call.arguments) {
      const TensorInfo& tensor = argument.tensor;
      Waiting* waiting = waiting_.find(argument);
      if (waiting == nullptr) continue;
      const auto [first, last] = extent_of(tensor);
      const auto [first_nan, last_nan] = waiting->extent;
      if (last <= first_nan || last_nan <= first) continue;
      // `x[i] += y` ends by copying x[i] to itself.
      const bool is_read = std::ranges::any_of(call.arguments, [&](const Value& other) {
        return model::is_input(call, other) && other.tensor.storage == tensor.storage;
      });
      if (is_read && !tracker.taints_of(tensor)[kNan]) continue;
      // A server fills the same buffer for its next request. Any other write may be a repair.
      if (!is_read && first <= first_nan && last_nan <= last && tensor.strides.empty())
        ended.push_back(std::move(waiting->hint));
      waiting_.erase(tensor);
    }
  }

  void note_result(const Call& call, const TensorInfo& result, Taint nan) {
    // A model may be cast before its weights are loaded, or run only to count its operations.
    if (nan->origin->kind == Origin::Kind::Uninitialised) return;
    if (waiting_.all().size() >= kMost) {
      was_full = true;
      return;
    }
    waiting_[result] = {{.path = std::move(nan),
                         .what = "is in a result that no later op used",
                         .at = call.head(),
                         .doubt = Doubt::UnusedResult},
                        extent_of(result)};
  }

  // Gives up waiting for an op to use the rest.
  void end_all() {
    const auto first = std::ssize(ended);
    for (auto& [address, waiting] : waiting_.all()) ended.push_back(std::move(waiting.hint));
    waiting_.clear();
    std::ranges::sort(ended.begin() + first, ended.end(), {}, [](const Harm& hint) {
      return std::pair(hint.path->origin->serial, UINT64_MAX - hint.at.index);
    });
  }

  std::vector<Harm> ended;
  bool was_full = false;

 private:
  // From its first element to just after its last.
  static std::pair<double, double> extent_of(const TensorInfo& tensor) {
    double length = tensor.strides.empty() ? tensor.elements() : 1;
    for (size_t d = 0; d < tensor.strides.size(); ++d)
      length += (static_cast<double>(tensor.shape[d]) - 1) * static_cast<double>(tensor.strides[d]);
    return {tensor.offset, static_cast<double>(tensor.offset) + length};
  }

  struct Waiting {
    Harm hint;
    std::pair<double, double> extent;  // of the result in its storage
  };

  model::StorageSlot<Waiting> waiting_;
};

}  // namespace simple_trace::rules::nan
