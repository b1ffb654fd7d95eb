#include "capture/locate/manual_updates.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <mutex>

#include "base/process.h"
#include "capture/describe/describer.h"

namespace simple_trace::capture {
namespace {

// So that a program which has left its backward pass behind does not pay for it.
constexpr int kMostOpsBeforeUpdate = 10'000;

}  // namespace

ManualUpdates& ManualUpdates::of(Steps& steps) {
  if (!steps.manual_updates) steps.manual_updates = std::make_unique<ManualUpdates>();
  return static_cast<ManualUpdates&>(*steps.manual_updates);
}

void ManualUpdates::end(Steps& steps) {
  std::unique_lock lock(process::mutex());
  const Leaves leaves = std::exchange(of(steps).leaves_, {});
  const bool has_updated = std::exchange(of(steps).updated_, 0) > 0;
  of(steps).summed_ = nullptr;
  lock.unlock();
  // Before an optimizer's step, such an update only nudges the weights or an adversarial input.
  const auto is_leaf = [&](void* tensor) {
    return leaves.contains(storage_impl_of(tensor_at(tensor)));
  };
  const PythonHooks* hooks = python_hooks;
  steps.manual_update_ended(has_updated && !(hooks != nullptr && is_training_expected() &&
                                             hooks->may_an_optimizer_hold(is_leaf)));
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
    self.sweeper_.make_room(self.leaves_, [](const auto& one) {
      return one.second.storage.expired() && !one.second.is_updated;
    });
    self.leaves_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
    self.ops_waited_ = 0;
    self.summed_ = nullptr;
    steps.await_manual_update();
  }
}

void ManualUpdates::note_op(const Operator& serving, CallValues& arguments, bool is_in_module,
                            Steps& steps) {
  std::unique_lock lock(process::mutex());
  const bool is_over = of(steps).add(serving, arguments.boxed(), is_in_module);
  lock.unlock();
  if (is_over || !steps.may_update_manually()) end(steps);
}

bool ManualUpdates::add(const Operator& serving, c10::ArrayRef<c10::IValue> arguments,
                        bool is_in_module) {
  const Op& op = *serving.op;
  bool builds_graph = false;
  c10::SmallVector<Leaf*, 4> changed;
  bool touches_leaf = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool changes = serving.schema->arguments[i].written ||
                         (i == 0 && op.has(Fact::AddsScaled, Fact::ReplacesData));
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      builds_graph |= c10::GradMode::is_enabled() && autograd_flags(tensor).is_in_graph;
      const auto leaf = leaves_.find(storage_impl_of(tensor));
      touches_leaf |= leaf != leaves_.end();
      if (leaf != leaves_.end() && changes) changed.push_back(&leaf->second);
    });
  }
  // `(weight - rate * gradient).detach()` is an update too, though its first op builds a graph.
  Leaf* summed = std::exchange(summed_, nullptr);
  if (summed != nullptr && op.has(Fact::Detaches)) changed.push_back(summed);
  if (builds_graph && !is_in_module && op.has(Fact::AddsScaled) && changed.size() == 1 &&
      !changed[0]->is_updated) {
    summed_ = changed[0];
    return false;
  }
  const bool runs_model =
      is_in_module || (builds_graph && !op.has(Fact::ReplacesData, Fact::Detaches));
  // Before the update, that may be for a metric or for the next part of the batch.
  if (updated_ > 0 && (runs_model || (updated_ == leaves_.size() && !touches_leaf))) return true;
  for (Leaf* leaf : changed) {
    if (!runs_model && !std::exchange(leaf->is_updated, true)) ++updated_;
  }
  return updated_ == 0 && ++ops_waited_ > kMostOpsBeforeUpdate;
}

}  // namespace simple_trace::capture
