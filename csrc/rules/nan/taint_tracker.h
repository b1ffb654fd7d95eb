#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "model/run.h"
#include "rules/nan/metrics.h"
#include "rules/nan/mixture.h"
#include "rules/nan/origin.h"

namespace simple_trace::rules::nan {

// Marks each storage of one process with the origins of the NaN and Inf in it. Ops pass these
// taints on from their inputs to their results.
class TaintTracker {
 public:
  static constexpr size_t kMostTainted = 100'000;

  using Taints = std::array<Taint, kNonFiniteKinds>;
  // A call, and what the program called if that is another op.
  struct Context {
    const Call& call;
    const Call* outermost;
  };
  struct Listener {
    std::function<void(const std::shared_ptr<Origin>&)> on_origin;
    std::function<bool(const Origin&)> did_harm;
  };

  TaintTracker(model::Run& run, Listener listener) : run_(run), listener_(std::move(listener)) {}

  // Call it first, for every call that begins or returns.
  void next_call() { copy_ = nullptr; }

  // Returns an input's taints. Values that no op was seen to make get their origin here.
  Taints read(const Context& context, const TensorInfo& tensor);
  // For a call that is starting: reads the inputs that it is about to change.
  void prepare(const Context& context);
  // Taints the results of a call that has returned.
  void propagate(const Context& context);
  // For a call that the search ignores. What it wrote must not be blamed on code outside the
  // dispatcher.
  void note_unfollowed_write(const Values& results);
  // For a collective that is starting. Returns the taint of what this rank sends, if any.
  Taint begin_collective(const Context& context);

  [[nodiscard]] Taints taints_of(const TensorInfo& tensor) const;
  // Those of any part of its storage.
  [[nodiscard]] Taints taints_of_storage(const TensorInfo& tensor) const;
  // The statistics of the whole storage, if they are known.
  [[nodiscard]] std::optional<stats::Summary> summary_of_storage(const TensorInfo& tensor) const;
  [[nodiscard]] bool is_trainable(const TensorInfo& tensor) const;
  // Whether nothing has been written to its storage since that was allocated.
  [[nodiscard]] bool is_untouched(const TensorInfo& tensor) const;

  static Taint best(const Taints& taints);
  [[nodiscard]] uint64_t newest_origin() const { return origins_; }
  [[nodiscard]] bool has_unintended_origin() const { return has_unintended_origin_; }
  [[nodiscard]] bool has_forgotten_taints() const { return has_forgotten_taints_; }

 private:
  struct Incoming {
    Call call;
    CollectiveId collective;
    Taint own;
    Taint received;
  };
  struct CallPosition {
    const Op* op = nullptr;  // null for none
    uint64_t index = 0;
    Where where{};
    uint64_t replays = 0;  // how many came before

    [[nodiscard]] Call call_on(const ThreadId& thread) const {
      return {.op = op, .thread = thread, .index = index, .where = where};
    }
  };
  struct Storage {
    Taints taints{};
    std::optional<stats::Summary> summary{};  // of the whole of it, when last written
    const Op* writer = nullptr;
    int32_t written_by_thread = 0;
    uint64_t written_at = 0;  // the index of the call
    bool trainable = false;
    // Set while we can account for all its values, so that any new one must have been written
    // without an op.
    CallPosition last_seen{};
    // Set while parts of it may never have been written.
    CallPosition allocated{};
    std::shared_ptr<const TensorInfo> as_allocated{};  // if its statistics were taken then
    bool untouched = false;
    // The allocation from whose unwritten memory its values were computed, if they are huge.
    CallPosition garbage_of{};
    // It is one of several results of a forward op, and nothing but copies has used it since. An
    // Inf in it may then be padding or a marker that the op's backward expects.
    bool is_only_saved = false;
    std::shared_ptr<Incoming> incoming{};   // the collective that fills it
    std::shared_ptr<const Call> brought{};  // that wrapped it, if it was too large to read then

    [[nodiscard]] bool was_written_inside(const Call& call) const {
      return written_by_thread == call.thread.tid && written_at > call.index;
    }
  };

  void drop_least_useful();
  void end_collective(const Call& call);
  void taint_result(const Context& context, size_t position);
  // The taint for a result whose only NaN and Inf lie where its op has written nothing, or null.
  Taint unwritten_end(const Context& context, size_t position);
  [[nodiscard]] bool is_only_saved(const Call& call) const;
  // Those of an input's taints that may get into the call's results.
  [[nodiscard]] Taints taints_taken(const Call& call, const TensorInfo& input) const;
  [[nodiscard]] Taints taints_of_inputs(const Call& call, size_t result) const;
  // The taints for a result that is not finite.
  Taints explain(const Context& context, size_t position);
  // The taint of one kind of value in a result, when values of that kind came in. If the op has
  // made more of them, `of_new_values` gives their taint.
  Taint blend(const Call& call, size_t position, size_t kind,
              const std::function<Taint()>& of_new_values);
  void add_to_storage(Storage& storage, const TensorInfo& result, const Taints& taints);
  void note_stopped_recomputation(const Call& call);
  std::vector<TaintedStorage> held_values();
  Taint arrival(const Context& context, const TensorInfo& tensor, Storage& storage);
  // `inf` is the taint of any Inf among the inputs, and `item` the result's in the whole call.
  Taint fresh(const Context& context, size_t position, const Taint& inf, std::optional<Item> item);
  Taint written_outside(const Context& context, const TensorInfo& tensor, const Storage& storage);
  // Whether memory that an op allocated has changed with no op writing to it.
  bool was_filled_outside(const Storage& storage, const TensorInfo& tensor);
  [[nodiscard]] CallPosition position_of(const Call& call) const {
    return {call.op, call.index, call.where, replays_};
  }
  [[nodiscard]] std::optional<Call> replay_since(const CallPosition& moment,
                                                 const TensorInfo& tensor) const;
  // The allocation whose unwritten memory has gone into a result. Its op is null if none has.
  [[nodiscard]] CallPosition garbage_in(const Call& call, size_t result) const;
  Taint allocation(const CallPosition& allocated, const Call& user, const TensorInfo& tensor);
  void note_sparse_values(const Call& call);
  Taint make(Origin::Kind kind, const Context& context, const TensorInfo& tensor,
             const std::function<void(Origin&)>& complete = {});
  // All the origins in one long call share a copy of it.
  std::shared_ptr<Call> copy_of(const Call& call);
  Storage& storage_of(const TensorInfo& tensor);

  model::Run& run_;
  Listener listener_;
  model::StorageSlot<Storage> storages_{run_.storages};
  std::shared_ptr<Call> copy_;
  std::unordered_map<int32_t, std::shared_ptr<Incoming>> running_collectives_;  // by thread
  bool has_run_collective_ = false;
  bool has_only_saved_ = false;  // any storage has been
  bool has_unintended_origin_ = false;
  bool has_forgotten_ = false;
  bool has_forgotten_taints_ = false;
  NormHistory history_;
  uint64_t origins_ = 0;
  uint64_t replays_ = 0;
  Call last_replay_;
  ForwardOrigins forward_origins_;
  // A checkpoint stops its last op before that returns, though the backward pass uses its result.
  Taints of_stopped_op_;
  // The storages that values() has lately taken from sparse tensors, with those tensors' taints.
  std::unordered_map<uint64_t, Taint> sparse_values_;
  Metrics metrics_;
  // The sites whose allocations have been seen to get filled without an op.
  std::set<std::tuple<const Op*, const Site*, Phase>> filled_outside_;
};

}  // namespace simple_trace::rules::nan
