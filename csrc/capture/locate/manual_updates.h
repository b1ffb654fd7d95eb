#pragma once

#include <torch/csrc/autograd/function.h>

#include <unordered_map>

#include "base/sweep.h"
#include "capture/describe/call_values.h"
#include "capture/describe/operators.h"
#include "capture/storages/weak_storage.h"
#include "session/steps.h"

namespace simple_trace::capture {

// Ends the steps of a loop that has no optimizer. After a backward pass, such a loop writes to the
// leaves of the graph, or adds to them outside the graph. Its step ends with the last of those ops.
// Autograd's threads use it too, so it takes process::mutex().
class ManualUpdates final : public Steps::Part {
 public:
  // For each node of a backward pass.
  static void note_node(const torch::autograd::Node& node, Steps& steps);
  // For each top-level op outside a backward pass, while Steps::awaits_manual_update() is true.
  static void note_op(const Operator& serving, CallValues& arguments, bool is_in_module,
                      Steps& steps);

 private:
  struct Leaf {
    WeakStorage storage;
    bool is_updated = false;
  };
  using Leaves = std::unordered_map<const c10::StorageImpl*, Leaf>;

  static ManualUpdates& of(Steps& steps);
  // Call it without the lock, since it may need the interpreter's.
  static void end(Steps& steps);
  // Returns whether the update, or the wait for one, is over.
  bool add(const Operator& serving, c10::ArrayRef<c10::IValue> arguments, bool is_in_module);

  Leaves leaves_;
  Sweeper sweeper_;
  Leaf* summed_ = nullptr;  // by the last op, in the graph
  size_t updated_ = 0;
  int ops_waited_ = 0;
};

}  // namespace simple_trace::capture
