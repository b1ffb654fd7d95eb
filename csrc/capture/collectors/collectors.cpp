#include "capture/collectors/collectors.h"

#include "capture/collectors/dumps/snapshot_store.h"
#include "capture/collectors/memory/living_storages.h"
#include "capture/collectors/stats/selection.h"
#include "capture/collectors/stats/touched.h"
#include "capture/collectors/training/training_watch.h"
#include "capture/describe/groups.h"
#include "capture/describe/parameters.h"
#include "capture/describe/tensor_memory.h"

namespace simple_trace::capture {
namespace {

template <class Part>
Part& part_for(const DescribedCall& call) {
  return call.running.thread->part<Part>();
}

void name_arguments_and_group(const DescribedCall& call) {
  part_for<ParameterNames>(call).name_arguments(call.running, call.tensors);
  if (call.running.call.op->is(Op::kCollective)) describe_group(call.running, call.values);
}

void name_results(const DescribedCall& call) {
  part_for<ParameterNames>(call).name_results(call.running, call.tensors);
}

void keep_live_results(const DescribedCall& call) {
  for (const DescribedTensor& result : call.tensors)
    call.running.call.live_results.push_back(result.tensor->unsafeGetTensorImpl());
}

void read_arguments(const DescribedCall& call) {
  part_for<ResultStats>(call).begin(call.running, call.values);
  plan_touch(call.running, call.values);
  read_new_inputs(call.running, call.tensors);
}

void read_results(const DescribedCall& call) {
  part_for<ResultStats>(call).fill(call.running, call.tensors, call.running.sink->session().needs);
}

void read_after_error(const DescribedCall& call) {
  part_for<ResultStats>(call).forget_readings();
  read_inputs_after_error(call.running);
}

void count_arguments(const DescribedCall& call) {
  follow_arguments(call.running, call.tensors);
}

void count_results(const DescribedCall& call) {
  follow_results(call.running, call.tensors);
}

void watch_arguments(const DescribedCall& call) {
  part_for<TrainingWatch>(call).begin(call.running, call.values,
                                      call.locator.reentrant_checkpoint());
}

void watch_results(const DescribedCall& call) {
  part_for<TrainingWatch>(call).end(call.running, call.values);
}

// A DTensor gets the storage of its local part, so that it can be followed like a plain tensor.
void add_local_storages(const DescribedCall& call, Values& values) {
  for (const auto& [tensor, position] : call.tensors) {
    TensorInfo& info = values[position].tensor;
    if (info.form.empty()) [[likely]]
      continue;
    TensorInfo local;
    TensorDescriber().describe(local_part(*tensor), local);
    std::tie(info.storage, info.offset, info.fills_storage) =
        std::tie(local.storage, local.offset, local.fills_storage);
    info.placements = placements_of(*tensor);
  }
}

void localise_arguments(const DescribedCall& call) {
  add_local_storages(call, call.running.call.arguments);
}

void localise_results(const DescribedCall& call) {
  add_local_storages(call, call.running.call.results);
}

void take_snapshot(const DescribedCall& call) {
  if (call.running.sink->dump_store() != nullptr)
    begin_snapshot(call.running, call.values, call.tensors, call.locator.module_call());
}

}  // namespace

Collectors::Collectors(const ThreadSink& sink) {
  const auto add = [this](Collect before, Collect after, Collect failed = nullptr) {
    if (before != nullptr) before_op.push_back(before);
    if (after != nullptr) after_op.push_back(after);
    if (failed != nullptr) after_error.push_back(failed);
  };
  const Needs& needs = sink.session().needs;
  // Which arguments are read depends on their names, and which results are named on their values.
  if (needs.explanations) add(name_arguments_and_group, nullptr);
  if (needs.live_results) add(nullptr, keep_live_results);
  if (needs.details.stats.any()) add(read_arguments, read_results, read_after_error);
  if (needs.explanations) add(nullptr, name_results);
  if (needs.details.memory) add(count_arguments, count_results, count_results);
  if (needs.details.training) add(watch_arguments, watch_results);
  if (sink.session().dumps) add(take_snapshot, nullptr);
  // The others take a tensor with a storage for a plain one.
  if (needs.details.shapes) add(localise_arguments, localise_results);
}

}  // namespace simple_trace::capture
