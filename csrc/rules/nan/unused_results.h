#pragma once

#include <vector>

#include "rules/nan/taint_tracker.h"

namespace simple_trace::rules::nan {

// Finds results with NaN that no op goes on to use. The program may still read them through a
// pointer, as C++ programs do, which the tracer cannot see.
class UnusedResults {
 public:
  static constexpr size_t kMost = 10'000;

  explicit UnusedResults(model::Storages& storages);

  // For the program's calls that have returned: before and after their results get their taints.
  void note_inputs(const Call& call, const TaintTracker& tracker);
  void note_result(const Call& call, const TensorInfo& result, Taint nan);
  // Gives up waiting for an op to use the rest.
  void end_all();

  std::vector<Harm> ended;
  bool was_full = false;

 private:
  struct Waiting {
    Harm hint;
    std::pair<double, double> extent;  // of the result in its storage
  };

  model::StorageSlot<Waiting> waiting_;
};

}  // namespace simple_trace::rules::nan
