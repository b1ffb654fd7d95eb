#pragma once

#include <functional>
#include <map>

#include "event/tensor_ids.h"
#include "tree/outline.h"

namespace simple_trace::tree {

// Makes the tree of all threads. Give it every call, also those that `shows` refuses.
class TreePrinter {
 public:
  using Shows = std::function<bool(const Call&)>;

  TreePrinter(const TreeStyle& style, Shows shows) : style_(style), shows_(std::move(shows)) {}

  void begin(const Call& call);
  void end(const Call& call, bool returned);
  // Prints all that was held back.
  void flush();
  // The lines since the last call.
  std::string take() { return std::exchange(text_, {}); }

 private:
  Outline& outline_of(const Call& call);

  TreeStyle style_;
  Shows shows_;
  TensorIds ids_;
  std::string text_;
  // The calls that are open on each thread. Those that are not shown are null.
  std::map<ThreadId, std::vector<std::shared_ptr<Entry>>> open_;
  Sweeper sweeper_;
  std::map<ThreadId, Outline> outlines_;
  std::map<std::pair<int32_t, int32_t>, Outline*> last_forward_;  // by pid and rank
};

}  // namespace simple_trace::tree
