#pragma once

#include <span>
#include <utility>
#include <vector>

#include "diff/graph.h"
#include "diff/view_order.h"
#include "model/storages.h"
#include "recording/read/reader.h"

namespace simple_trace::diff {

// Remembers what each storage of one run holds, so that an op's inputs have values too.
class Storages {
 public:
  Storages(model::Storages& storages, Evidence evidence, recording::HashKind hash_kind);

  [[nodiscard]] bool has_usable_stats(const TensorInfo& tensor) const {
    return evidence_ == Evidence::Sketches ? tensor.stats.sketch.has_value()
                                           : evidence_ > Evidence::Structure && tensor.has_stats();
  }
  // `derived` stands in for the values where the recordings have none.
  [[nodiscard]] StatePtr describe(const TensorInfo& tensor, uint64_t derived) const;
  StatePtr read(const TensorInfo& tensor);
  // Returns the view's value. If the view is a node, that is always a new TensorState.
  StatePtr note_view(const TensorInfo& tensor, uint64_t derived, bool is_node);
  void note_base(const TensorInfo& tensor);
  void note_allocation(const TensorInfo& tensor);
  // For a result that has just been written, but not all of it.
  void note_unwritten_part(const TensorInfo& tensor);
  // `reads_it` is false for an op that only overwrites.
  Node::Result write(const TensorInfo& tensor, StatePtr state, bool reads_it);
  [[nodiscard]] bool holds(const TensorInfo& tensor, const TensorState& state) const;
  void forget(const TensorInfo& tensor) { storages_.erase(tensor); }

  // Forgets all the storages but these, which are in rising order.
  void keep_only(std::span<const uint64_t> alive);
  // Of all storages, oldest first.
  [[nodiscard]] std::vector<StatePtr> contents();
  // Whether there were so many storages that some were forgotten although they may be alive.
  [[nodiscard]] bool has_lost_track() const { return has_lost_track_; }

 private:
  struct Storage {
    StatePtr contents{};
    std::vector<std::pair<uint64_t, StatePtr>> views{};  // by layout, since the last write
    int64_t unwritten = 0;                               // about how many elements still are
    BaseLayout layout{};                                 // of the contents
    int64_t size = 0;
    bool trainable = false;
    Symbol parameter{};
    Symbol role{};

    void fill(const TensorInfo& tensor, const StatePtr& state);
    [[nodiscard]] StatePtr find(uint64_t layout) const;
  };

  Storage& storage_of(const TensorInfo& tensor);
  StatePtr value_of(Storage& storage, const TensorInfo& tensor) const;
  static void look_into(const Storage& storage, const TensorInfo& tensor, TensorState& state);
  static void remember(Storage& storage, const TensorInfo& tensor, const StatePtr& state);

  Evidence evidence_;
  recording::HashKind hash_kind_;
  bool has_lost_track_ = false;
  uint64_t writes_ = 0;
  model::StorageSlot<Storage> storages_;
};

}  // namespace simple_trace::diff
