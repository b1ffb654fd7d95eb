#include "capture/locate/nodes.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <cstring>
#include <mutex>

#include "base/leaked_singleton.h"
#include "capture/describe/parameters.h"
#include "capture/locate/call_table.h"

namespace simple_trace::capture {
namespace {

CallTable<1 << 19> node_makers;
CallTable<1 << 17> last_writers;  // by version counter

// Use it under process::mutex().
struct FailedNode {
  std::optional<Call> forward;
  std::optional<Call> overwriter;
};
std::atomic<bool> has_failed_node{false};

uint64_t node_key(uint64_t thread, uint64_t sequence) {
  // The second term gives each thread its own stretch of the table.
  return (thread << 44) + thread * 0x9e3779b1 + sequence + 1;
}

// Autograd detects a change by this counter. Views and detach() share it, and `.data` does not.
uint64_t version_counter_of(const at::Tensor& tensor) {
  const c10::VariableVersion& version = tensor.unsafeGetTensorImpl()->version_counter();
  uintptr_t address = 0;
  static_assert(sizeof(version) == sizeof(address));
  std::memcpy(&address, static_cast<const void*>(&version), sizeof(address));
  return address / 16;
}

bool came_after(const Call& call, const Call& other) {
  return call.thread.tid == other.thread.tid ? call.index > other.index
                                             : call.where.step >= other.where.step;
}

std::optional<Call> find_overwriter(ThreadState& thread, const Call& forward) {
  std::optional<Call> found;
  const PythonHooks* hooks = python_hooks;
  if (hooks == nullptr) return found;
  hooks->for_each_saved_tensor([&](void* address) {
    const at::Tensor saved = tensor_at(address);
    const uint64_t counter = version_counter_of(saved);
    if (found || counter == 0) return;
    std::optional<Call> writer = last_writers.get(counter);
    if (!writer || !came_after(*writer, forward)) return;
    TensorInfo& info = writer->arguments.add(Value::Kind::Tensor).tensor;
    TensorDescriber().describe(saved, info);
    copy_name(thread.part<ParameterNames>().find(saved), info);
    found = std::move(writer);
  });
  return found;
}

void note_failure(ThreadState& thread, const torch::autograd::Node& node) {
  // A node that runs a backward pass of its own, as a checkpoint does, fails after the one inside.
  if (has_failed_node) return;
  FailedNode failed{node_makers.get(node_key(node.thread_id(), node.sequence_nr()))};
  if (!failed.forward) return;
  failed.forward->where.node = Symbol::from_program(Symbol::Kind::Class, node.name());
  failed.overwriter = find_overwriter(thread, *failed.forward);
  const std::lock_guard lock(process::mutex());
  leaked_singleton<FailedNode>() = std::move(failed);
  has_failed_node = true;
}

}  // namespace

void note_maker_of_node(uint64_t sequence, const Call& call) {
  node_makers.set(node_key(at::RecordFunction::currentThreadId(), sequence), call);
}

std::pair<const Site*, Symbol> forward_site_and_label_of(const torch::autograd::Node& node) {
  return node_makers.site_and_label_for(node_key(node.thread_id(), node.sequence_nr()));
}

void note_writes(const RunningCall& running) {
  const Op& op = *running.call.op;
  // These write without telling autograd.
  if (running.inside_kernel || op.has(Fact::UpdatesRunningStatistics, Fact::ProcessGroupOp)) return;
  for (const auto& [position, value] : running.written) {
    for_each_tensor(*value, [&](const at::Tensor& tensor) {
      if (const uint64_t counter = version_counter_of(tensor))
        last_writers.set(counter, running.call);
    });
  }
}

void node_begins() {
  if (has_failed_node.load(std::memory_order_relaxed)) has_failed_node = false;
}

const at::Tensor* node_ends(ThreadState& thread, bool failed) {
  const auto node = torch::autograd::get_current_node();
  if (node && failed) note_failure(thread, *node);
  if (!node || failed || node->sequence_nr() != UINT64_MAX) return nullptr;
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node.get());
  if (accumulator == nullptr) return nullptr;
  thread.part<ParameterNames>().name_gradient_of(accumulator->variable);
  return &accumulator->variable;
}

void add_failed_node(ExceptionEvent& exception) {
  const std::lock_guard lock(process::mutex());
  if (!has_failed_node) return;
  exception.forward = leaked_singleton<FailedNode>().forward;
  exception.overwriter = leaked_singleton<FailedNode>().overwriter;
}

}  // namespace simple_trace::capture
