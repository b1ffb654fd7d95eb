#include "capture/locate/manual_updates.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <mutex>

#include "base/process.h"
#include "capture/describe/describer.h"

namespace simple_trace::capture {

ManualUpdates& ManualUpdates::of(Steps& steps) {
  if (!steps.manual_updates) steps.manual_updates = std::make_unique<ManualUpdates>();
  return static_cast<ManualUpdates&>(*steps.manual_updates);
}

ManualUpdates::Leaf* ManualUpdates::find(const at::Tensor& tensor) {
  const auto found =
      leaves_.find(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  return found != leaves_.end() ? &found->second : nullptr;
}

void ManualUpdates::end(Steps& steps) {
  steps.manual_update_ended(/*has_updated=*/std::exchange(updated_, 0) > 0);
  leaves_.clear();
}

void ManualUpdates::note_node(const torch::autograd::Node& node, Steps& steps) {
  // autograd.grad() runs no AccumulateGrad, but its nodes lead to them all the same.
  for (const torch::autograd::Edge& edge : node.next_edges()) {
    if (!edge.function || edge.function->sequence_nr() != UINT64_MAX) continue;
    const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(edge.function.get());
    if (leaf == nullptr) continue;
    const c10::Storage& storage = leaf->variable.unsafeGetTensorImpl()->unsafe_storage();
    if (!storage) continue;
    const std::lock_guard lock(process::mutex());
    ManualUpdates& self = of(steps);
    if (self.updated_ > 0) self.end(steps);
    self.sweeper_.make_room(self.leaves_,
                            [](const auto& one) { return one.second.storage.expired(); });
    self.leaves_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
    steps.await_manual_update();
  }
}

void ManualUpdates::note_op(const Operator& serving, CallValues& arguments, bool is_in_module,
                            Steps& steps) {
  const Op& op = *serving.op;
  const c10::ArrayRef<c10::IValue> values = arguments.boxed();
  const std::lock_guard lock(process::mutex());
  ManualUpdates& self = of(steps);
  bool builds_graph = false;
  bool touches_leaf = false;
  c10::SmallVector<Leaf*, 4> changed;
  for (size_t i = 0; i < values.size(); ++i) {
    const bool changes = serving.schema->arguments[i].written ||
                         (i == 0 && op.has(Fact::AddsScaled, Fact::ReplacesData));
    for_each_tensor(values[i], [&](const at::Tensor& tensor) {
      builds_graph |= c10::GradMode::is_enabled() && autograd_flags(tensor).is_in_graph;
      Leaf* leaf = self.find(tensor);
      touches_leaf |= leaf != nullptr;
      if (leaf != nullptr && changes) changed.push_back(leaf);
    });
  }
  builds_graph &= !op.has(Fact::ReplacesData, Fact::Detaches);
  // The program may compute a metric between the backward pass and the update. One that runs its
  // model again for a new gradient is accumulating, and that pass will name the leaves anew.
  const bool runs_model = builds_graph || is_in_module;
  const bool is_over = self.updated_ == 0
                           ? builds_graph && is_in_module
                           : runs_model || (self.updated_ == self.leaves_.size() && !touches_leaf);
  if (is_over || !steps.may_update_manually()) return self.end(steps);
  if (runs_model) return;
  for (Leaf* leaf : changed) self.updated_ += std::exchange(leaf->is_updated, true) ? 0 : 1;
}

}  // namespace simple_trace::capture
