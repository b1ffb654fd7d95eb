#include "capture/keep/module_inputs.h"

#include <algorithm>
#include <cstdlib>

#include "capture/describe/describer.h"
#include "session/hooks.h"

namespace simple_trace::capture {
namespace {

constexpr size_t kMostModuleCalls = 64;

TensorSnapshot::Node node_for(const PythonValue& value, TensorSnapshot& snapshot) {
  using Kind = TensorSnapshot::Node::Kind;
  if (value.kind == PythonValue::Kind::Leaf)
    return snapshot.node_of(std::visit(ToIValue{}, value.leaf), "an input of the model");
  if (value.kind == PythonValue::Kind::Unsaved)
    return snapshot.unsaved("an input of the model", std::get<std::string>(value.leaf));
  TensorSnapshot::Node node{.kind = value.kind == PythonValue::Kind::Dict    ? Kind::Dict
                                    : value.kind == PythonValue::Kind::Tuple ? Kind::Tuple
                                                                             : Kind::List};
  node.items.reserve(value.items.size());
  for (const PythonValue& item : value.items) node.items.push_back(node_for(item, snapshot));
  return node;
}

bool has_returned(const ModuleCalls::Entry& entry) {
  return entry.end_node != UINT64_MAX;
}

}  // namespace

TensorSnapshot borrow_module_inputs() {
  TensorSnapshot snapshot;
  python_hooks.load()->with_module_inputs(
      [&](const PythonValue& inputs) { snapshot.root = node_for(inputs, snapshot); });
  return snapshot;
}

void ModuleCalls::add(Entry entry) {
  if (entries_.size() == kMostModuleCalls) entries_.pop_front();
  entries_.push_back(std::move(entry));
}

void ModuleCalls::close(uint64_t thread, uint64_t end_node) {
  const auto open = std::ranges::find_if(
      entries_, [&](const Entry& entry) { return entry.thread == thread && !has_returned(entry); });
  if (open == entries_.end()) return;
  open->end_node = end_node;
  if (end_node <= open->first_node) entries_.erase(open);  // it has no backward pass
}

// The last call of a thread that has gone quiet is never closed.
void ModuleCalls::begin_step(int64_t step) {
  std::erase_if(entries_, [&](const Entry& entry) {
    return has_returned(entry) || std::abs(step - entry.step) > 1;
  });
}

bool ModuleCalls::drop_oldest() {
  const auto oldest = std::ranges::find_if(entries_, has_returned);
  if (oldest == entries_.end()) return false;
  entries_.erase(oldest);
  return true;
}

std::shared_ptr<const TensorSnapshot> ModuleCalls::running(uint64_t thread, uint64_t serial) const {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.thread == thread && entry.serial == serial;
  });
  return found != entries_.end() ? found->inputs : nullptr;
}

std::shared_ptr<const TensorSnapshot> ModuleCalls::maker_of(uint64_t thread, uint64_t node) const {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.thread == thread && node >= entry.first_node && node < entry.end_node;
  });
  return found != entries_.end() ? found->inputs : nullptr;
}

}  // namespace simple_trace::capture
