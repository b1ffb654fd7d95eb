#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <memory>

#include "capture/collectors/dumps/tensor_snapshot.h"
#include "capture/describe/describer.h"
#include "session/hooks.h"

namespace simple_trace::capture {

inline TensorSnapshot::Node node_for(const PythonValue& value, TensorSnapshot& snapshot) {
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

// The `module`, `args` and `kwargs` of the outermost module call on this thread, in that order.
// Their storages are borrowed. It calls into Python.
inline TensorSnapshot borrow_module_inputs() {
  TensorSnapshot snapshot;
  python_hooks.load()->with_module_inputs(
      [&](const PythonValue& inputs) { snapshot.root = node_for(inputs, snapshot); });
  return snapshot;
}

// The inputs of one step's outermost module calls. A backward op finds its own by the numbers that
// autograd gives to nodes, since a model may be called several times before one backward pass.
class ModuleCalls {
 public:
  struct Entry {
    uint64_t thread;  // as autograd's nodes name it
    uint64_t serial;  // among its thread's module calls
    int64_t step;
    uint64_t first_node;
    uint64_t end_node = UINT64_MAX;  // until it is known to have returned
    std::shared_ptr<const TensorSnapshot> inputs{};
  };

  void add(Entry entry) {
    if (entries_.size() == kMostModuleCalls) entries_.pop_front();
    entries_.push_back(std::move(entry));
  }

  // The thread's call, if it has one, has returned.
  void close(uint64_t thread, uint64_t end_node) {
    const auto open = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.thread == thread && !has_returned(entry);
    });
    if (open == entries_.end()) return;
    open->end_node = end_node;
    if (end_node <= open->first_node) entries_.erase(open);  // it has no backward pass
  }

  // The last call of a thread that has gone quiet is never closed.
  void begin_step(int64_t step) {
    std::erase_if(entries_, [&](const Entry& entry) {
      return has_returned(entry) || std::abs(step - entry.step) > 1;
    });
  }

  // Returns false if no call has returned.
  bool drop_oldest() {
    const auto oldest = std::ranges::find_if(entries_, has_returned);
    if (oldest == entries_.end()) return false;
    entries_.erase(oldest);
    return true;
  }

  // Both return null if it is not there.
  [[nodiscard]] std::shared_ptr<const TensorSnapshot> running(uint64_t thread,
                                                              uint64_t serial) const {
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.thread == thread && entry.serial == serial;
    });
    return found != entries_.end() ? found->inputs : nullptr;
  }

  [[nodiscard]] std::shared_ptr<const TensorSnapshot> maker_of(uint64_t thread,
                                                               uint64_t node) const {
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.thread == thread && node >= entry.first_node && node < entry.end_node;
    });
    return found != entries_.end() ? found->inputs : nullptr;
  }

  [[nodiscard]] const std::deque<Entry>& all() const { return entries_; }

 private:
  static constexpr size_t kMostModuleCalls = 64;

  static bool has_returned(const ModuleCalls::Entry& entry) { return entry.end_node != UINT64_MAX; }

  std::deque<Entry> entries_;  // oldest first
};

}  // namespace simple_trace::capture
