#include "dispatch/locate/locator.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>

#include "base/lasting.h"
#include "dispatch/describe/running_call.h"
#include "dispatch/locate/labels.h"

namespace simple_trace::dispatch {
namespace {

constexpr uint64_t kMaxNodesBetweenOps = 4;
constexpr size_t kMaxMovedSites = 50'000;

// The sites that made the newest autograd nodes. Any thread may run a node, so all share the table.
class NodeSites {
 public:
  static constexpr uint64_t kSize = 1 << 19;

  void set(uint64_t thread, uint64_t sequence, const Site& site) {
    Entry& entry = entry_for(thread, sequence);
    std::atomic_ref(entry.key).store(0, std::memory_order_relaxed);
    std::atomic_ref(entry.site).store(&site, std::memory_order_release);
    std::atomic_ref(entry.key).store(key_of(thread, sequence), std::memory_order_release);
  }
  const Site& get(uint64_t thread, uint64_t sequence) {
    Entry& entry = entry_for(thread, sequence);
    const auto is_there = [&] { return std::atomic_ref(entry.key) == key_of(thread, sequence); };
    // Another thread may be giving the entry to a newer node.
    const Site* site = is_there() ? std::atomic_ref(entry.site).load() : nullptr;
    return site != nullptr && is_there() ? *site : kUnknownSite;
  }

 private:
  struct Entry {
    uint64_t key;
    const Site* site;
  };

  static uint64_t key_of(uint64_t thread, uint64_t sequence) {
    return (thread << 44) + sequence + 1;
  }
  Entry& entry_for(uint64_t thread, uint64_t sequence) {
    return entries_[(sequence + thread * 0x9e3779b1) % kSize];
  }

  std::array<Entry, kSize> entries_;  // with no initialiser, its pages cost nothing until used
};
NodeSites node_sites;

PythonStack python_stack(bool in_backward) {
  const Host* hooks = host;
  return hooks != nullptr ? hooks->read_stack(in_backward) : PythonStack{};
}

bool builds_graph(c10::ArrayRef<c10::IValue> arguments) {
  bool any = false;
  if (!c10::GradMode::is_enabled()) return false;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) { any |= tensor.requires_grad(); });
  }
  return any;
}

}  // namespace

Where Locator::locate(ThreadState& thread, const Op& op, c10::ArrayRef<c10::IValue> arguments,
                      const std::shared_ptr<Steps>& steps) {
  const Labels labels = current_labels(thread);
  Where where{.phase = Phase::Forward, .label = labels.innermost};
  if (torch::autograd::get_current_node()) {
    steps->note_training();
    locate_backward(where);
  } else {
    const PythonStack stack = python_stack(/*in_backward=*/false);
    where.site = stack.site;
    // A backward pass ends with callbacks that belong to no node, such as DDP's last copy.
    if (torch::autograd::get_current_graph_task_id() != -1) where.phase = Phase::Backward;
    if (stack.printing) where.label = lasting([] { return Symbol(kPrintingLabel); });
    // An optimizer may run the model again through its closure.
    if (labels.in_optimizer_step && stack.site->module.empty() && !builds_graph(arguments)) {
      where.phase = Phase::Optimizer;
    }
    if (steps->counts_module_calls()) count_module_calls(thread, stack.outermost_call, steps);
    if (op.has(Fact::ChecksScaledGradients, Fact::UpdatesLossScale)) steps->note_scaler();
    if (op.has(Fact::UpdatesLossScale)) steps->scaler_updated();
  }
  where.step = steps->current();
  // A custom autograd function takes its sequence number before its first op runs, so that op
  // claims the number too. Numbers from further back were taken while nothing was traced.
  const uint64_t next_node = at::sequence_number::peek();
  if (next_node - unclaimed_node_ > kMaxNodesBetweenOps) unclaimed_node_ = next_node - 1;
  return where;
}

void Locator::locate_backward(Where& where) {
  const auto node = torch::autograd::get_current_node();
  if (const std::pair<const void*, uint64_t> id{node.get(), node->sequence_nr()};
      id != last_node_) {
    last_node_ = id;
    // The nodes of all Python functions share one type.
    const auto& running = *node;
    Symbol& name = node_names_[typeid(running)];
    if (name.empty() || std::string_view(typeid(running).name()).ends_with("PyNodeE")) {
      name = Symbol::from_program(Symbol::Kind::Class, node->name());
    }
    last_node_name_ = name;
    // AccumulateGrad has no forward op. It runs straight after the node that made its gradient.
    if (node->sequence_nr() != UINT64_MAX) {
      last_node_site_ = &node_sites.get(node->thread_id(), node->sequence_nr());
    }
  }
  where.phase = Phase::Backward;
  where.node = last_node_name_;
  where.site = last_node_site_;
  if (!c10::GradMode::is_enabled()) return;
  const PythonStack stack = python_stack(/*in_backward=*/true);
  if (stack.in_checkpoint || !stack.site->module.empty()) {
    where.phase = Phase::Recompute;
    where.site = stack.site;
    where.node = {};
  }
}

void Locator::claim_new_nodes(const Site& site) {
  const uint64_t thread = at::RecordFunction::currentThreadId();
  for (const uint64_t end = at::sequence_number::peek(); unclaimed_node_ < end; ++unclaimed_node_) {
    node_sites.set(thread, unclaimed_node_, site);
  }
}

const Site& Locator::moved_to(const Site& site, const Site& lines) {
  if (moved_sites_.size() >= kMaxMovedSites) moved_sites_.clear();
  const Site*& moved = moved_sites_[(uint64_t{site.id} << 32) | lines.id];
  if (moved == nullptr) {
    const Site& caller = lines.caller_file.empty() ? site : lines;
    moved = &Site::from_program(
        {site.module, lines.file, lines.line, caller.caller_file, caller.caller_line});
  }
  return *moved;
}

// There are no hooks on the model, so a module call is known to have returned only at the next op.
void Locator::count_module_calls(ThreadState& thread, PythonStack::ModuleCall outermost,
                                 const std::shared_ptr<Steps>& steps) {
  using enum PythonStack::ModuleCall;
  if (outermost != Marked && module_call_steps_) {
    if (!module_call_used_grad_) module_call_steps_->module_returned_without_grad();
    module_call_steps_ = nullptr;
  }
  if (outermost == Unmarked) {
    host.load()->mark_module_call();
    module_call_steps_ = steps;
    module_call_used_grad_ = false;
  }
  module_call_used_grad_ |=
      std::exchange(thread.compiled_call_wants_grad, false) || c10::GradMode::is_enabled();
}

}  // namespace simple_trace::dispatch
