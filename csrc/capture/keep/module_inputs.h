#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "capture/keep/tensor_snapshot.h"

namespace simple_trace::capture {

// The `module`, `args` and `kwargs` of the outermost module call on this thread, in that order.
// Their storages are borrowed. It calls into Python.
TensorSnapshot borrow_module_inputs();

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

  void add(Entry entry);
  // The thread's call, if it has one, has returned.
  void close(uint64_t thread, uint64_t end_node);
  void begin_step(int64_t step);
  // Returns false if no call has returned.
  bool drop_oldest();

  // Both return null if it is not there.
  [[nodiscard]] std::shared_ptr<const TensorSnapshot> running(uint64_t thread,
                                                              uint64_t serial) const;
  [[nodiscard]] std::shared_ptr<const TensorSnapshot> maker_of(uint64_t thread,
                                                               uint64_t node) const;
  [[nodiscard]] const std::deque<Entry>& all() const { return entries_; }

 private:
  std::deque<Entry> entries_;  // oldest first
};

}  // namespace simple_trace::capture
