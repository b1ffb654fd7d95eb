#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "dispatch/keep/picture.h"

namespace simple_trace::dispatch {

// The `args` and `kwargs` of the outermost module call on this thread, on loan. It may call into
// Python, and so may its destruction.
Picture borrow_module_inputs();

// The inputs of one step's outermost module calls. A backward op finds its own by the numbers that
// autograd gives to nodes, since a model may be called several times before one backward pass.
class ModuleCalls {
 public:
  struct Entry {
    int32_t tid;
    uint64_t serial;  // among its thread's module calls
    uint64_t first_node;
    uint64_t end_node = UINT64_MAX;  // until it is known to have returned
    std::shared_ptr<const Picture> inputs;
  };

  void add(Entry entry);
  // The thread's call, if it has one, has returned.
  void close(int32_t tid, uint64_t end_node);
  void drop_closed();
  // Returns false if no call has returned.
  bool drop_oldest();

  // Both return null if it is not there.
  [[nodiscard]] std::shared_ptr<const Picture> running(int32_t tid, uint64_t serial) const;
  [[nodiscard]] std::shared_ptr<const Picture> maker_of(uint64_t node, int32_t tid) const;
  [[nodiscard]] const std::deque<Entry>& all() const { return entries_; }

 private:
  std::deque<Entry> entries_;  // oldest first
};

}  // namespace simple_trace::dispatch
