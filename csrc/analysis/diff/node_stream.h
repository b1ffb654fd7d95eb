#pragma once

#include <deque>
#include <optional>
#include <unordered_set>
#include <vector>

#include "analysis/diff/storages.h"
#include "analysis/flow/nesting.h"
#include "recording/read/reader.h"

namespace simple_trace::analysis::diff {

// Reads a recording as nodes, which are kernels, top-level views, and the ops by which the program
// reads values. A composite op is replaced by the ops inside it.
class NodeStream {
 public:
  NodeStream(recording::Reader& reader, Evidence evidence)
      : reader_(reader), evidence_(evidence), storages_(evidence) {}

  std::optional<Node> next();

 private:
  struct Thread {
    uint64_t newest_node = 0;
    std::unordered_set<uint64_t> printed;  // the storages that the current print has used
  };

  void add(Thread& thread, std::optional<Node> node);
  void add_call(Thread& thread, const Call& call);
  std::optional<Node> node_of(Thread& thread, const Call& call);
  std::optional<Node> printing(Thread& thread, const Call& call);
  Node begin_node(const Call& call);
  void add_results(Node& node, const Call& call);
  [[nodiscard]] bool passes_results_on(const Thread& thread, const Call& call) const;

  recording::Reader& reader_;
  Evidence evidence_;
  flow::Nesting nesting_;
  Storages storages_;
  std::vector<Thread> threads_;
  std::deque<Node> ready_;
};

}  // namespace simple_trace::analysis::diff
