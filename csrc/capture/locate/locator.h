#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/flat_hash_map.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <typeinfo>

#include "capture/describe/operators.h"
#include "capture/describe/running_call.h"
#include "capture/locate/labels.h"
#include "capture/locate/native_optimizers.h"
#include "capture/locate/torchscript.h"
#include "session/hooks.h"
#include "session/steps.h"
#include "session/thread_state.h"

namespace simple_trace::capture {

// Works out where one thread's top-level ops come from. Nested ops share the answer.
class Locator {
 public:
  Where locate(RunningCall& running, CallValues& arguments, const Session& session);
  // With `dump=`, the number of the outermost module call that the last op outside a backward pass
  // was in, or 0 for none.
  [[nodiscard]] uint64_t module_call() const { return is_in_module_call_ ? module_calls_ : 0; }
  // Whether the last op outside a backward pass came from no Python code.
  [[nodiscard]] bool was_native() const { return was_native_; }
  // Whether the op that was located last unpacks a batch from a DataLoader's worker.
  [[nodiscard]] bool receives_batch() const { return receives_batch_; }
  // The line that began the reentrant checkpoint which that op was in, if any.
  [[nodiscard]] const Site* reentrant_checkpoint() const { return reentrant_checkpoint_; }
  // Call it when the located op has returned, since it may have made autograd nodes.
  void claim_new_nodes(const Call& call);
  // A site with the module of one and the source lines of another. If those have no line of the
  // user's own, it gets that of `around`.
  const Site& combined(const Site& of_module, const Site& of_line, const Site& around);

 private:
  // Returns whether an optimizer of torch::optim is among the op's callers.
  bool locate_natively(ThreadState& thread, const Operator& serving, CallValues& arguments,
                       const std::shared_ptr<Steps>& steps, Where& where);
  void locate_backward(ThreadState& thread, const Labels& labels, Steps& steps, Where& where);
  // For an op of a backward pass that no line of the program stands behind.
  const Site& backward_caller();
  // The site with the scope added to its module.
  const Site& in_scope(const Site& site, Symbol scope);
  void count_module_calls(ThreadState& thread, PythonStack::ModuleCall outermost,
                          const std::shared_ptr<Steps>& steps);

  uint64_t unclaimed_node_ = 0;  // autograd's sequence number
  std::pair<const void*, uint64_t> last_node_;
  Symbol last_node_name_;
  const Site* last_node_site_ = &kUnknownSite;
  Symbol last_node_label_;
  std::pair<int, const Site*> backward_caller_{-1, &kUnknownSite};  // with autograd's graph task
  ska::flat_hash_map<const std::type_info*, Symbol> node_names_;
  std::map<std::array<uint32_t, 3>, const Site*> combined_sites_;
  std::map<std::array<uint32_t, 2>, const Site*> scoped_sites_;
  ScriptPlaces script_places_;
  NativeOptimizers native_optimizers_;
  bool was_native_ = false;
  bool receives_batch_ = false;
  const Site* reentrant_checkpoint_ = nullptr;

  uint64_t module_calls_ = 0;  // that have been marked
  bool is_in_module_call_ = false;
  std::shared_ptr<Steps> module_call_steps_;  // null unless an outermost module call is running
  bool module_call_used_grad_ = false;
};

}  // namespace simple_trace::capture
