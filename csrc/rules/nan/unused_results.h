#pragma once

#include <map>
#include <vector>

#include "rules/nan/taint_tracker.h"

namespace simple_trace::analysis {

// Finds results with NaN that no op goes on to use. The program may still read them through a
// pointer, as C++ programs do, which the tracer cannot see.
class UnusedResults {
 public:
  static constexpr size_t kMost = 10'000;

  // Call it first for every call that begins or returns, since any may show that a storage is gone.
  void note_freed(const Call& call, const Values& values);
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

  void end(uint64_t storage);

  std::map<uint64_t, Waiting> by_storage_;
};

}  // namespace simple_trace::analysis
