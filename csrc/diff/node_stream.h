#pragma once

#include <deque>
#include <optional>
#include <unordered_set>
#include <vector>

#include "diff/storages.h"
#include "model/run.h"
#include "recording/read/reader.h"

namespace simple_trace::diff {

// What a NodeStream's reader must be opened with.
// Calls after a lost block would be paired with the wrong ones of the other run.
inline recording::ReadOptions reading_options(bool wants_rows = false) {
  return {.wants_freed = true,
          .wants_live_storages = true,
          .wants_rows = wants_rows,
          .ends_at_damage = true};
}

// Reads a recording as nodes, which are kernels, top-level views, and the ops by which the program
// reads values. A composite op is replaced by the ops inside it.
class NodeStream {
 public:
  NodeStream(recording::Reader& reader, Evidence evidence)
      : reader_(reader),
        evidence_(evidence),
        run_({}, reader),
        storages_(run_.storages, evidence, reader.hash_kind()) {}

  std::optional<Node> next();
  // What the run has left behind, if tracing ended or paused within its first `nodes` nodes. There
  // is always a last such list, once next() has come to the end.
  std::optional<LiveTensors> take_live_tensors(uint64_t nodes);
  [[nodiscard]] bool has_lost_track() const { return storages_.has_lost_track(); }

 private:
  struct Thread {
    uint64_t newest_node = 0;
    std::unordered_set<uint64_t> printed;  // the tensors that the current print has used
  };

  void note_live_storages(int64_t before_ns);
  void note_end();
  void add_live_tensors(bool are_alive);
  void note_returned(const Call& call);
  void add(Thread& thread, std::optional<Node> node);
  void add_call(Thread& thread, const Call& call);
  std::optional<Node> node_of(Thread& thread, const Call& call);
  std::optional<Node> printing(Thread& thread, const Call& call);
  Node begin_node(const Call& call);
  bool has_unwritten_end(const Call& call, size_t result);
  void add_results(Node& node, const Call& call);
  [[nodiscard]] bool passes_results_on(const Thread& thread, const Call& call) const;

  recording::Reader& reader_;
  Evidence evidence_;
  model::Run run_;
  Storages storages_;
  std::vector<Thread> threads_;
  std::deque<Node> ready_;
  std::vector<uint64_t> file_names_;  // hashes, by the id of the file's path
  uint64_t nodes_ = 0;
  LiveTensors::Returned returned_;
  std::deque<std::pair<uint64_t, LiveTensors>> live_tensors_;  // each after so many nodes
  std::optional<uint64_t> nodes_at_live_tensors_;
};

}  // namespace simple_trace::diff
