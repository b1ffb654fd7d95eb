#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "capture/collectors/dumps/call_snapshot.h"

namespace simple_trace::capture {

// The calls whose statistics a device has yet to deliver, so that nobody knows whether they are at
// fault. Their arguments stay borrowed meanwhile, which costs no copy.
class HeldCalls {
 public:
  static constexpr size_t kBudget = 512 << 20;

  void add(const Call& call, CallSnapshot call_snapshot) {
    size_t copied_bytes = 0;
    for (TensorSnapshot::Piece& piece : call_snapshot.arguments.pieces) {
      if (piece.copy) copied_bytes += piece.copy->size;
      if (!piece.borrowed) continue;
      const c10::Storage& storage = piece.borrowed->storage;
      // The model keeps its parameters alive anyway.
      const HeldStorage held_storage{piece.borrowed, piece.is_parameter ? 0 : storage.nbytes()};
      const auto [known, is_new] =
          storages_.try_emplace(storage.unsafeGetStorageImpl(), held_storage);
      if (is_new) bytes_ += held_storage.bytes;
      piece.borrowed = known->second.borrowed;
    }
    bytes_ += copied_bytes;
    calls_.emplace(CallId::of(call), Held{std::move(call_snapshot), copied_bytes});
  }

  // Null if it is not held.
  [[nodiscard]] const CallSnapshot* find(const Call& call) const {
    const auto found = calls_.find(CallId::of(call));
    return found != calls_.end() ? &found->second.call_snapshot : nullptr;
  }

  void release(const Call& call) {
    auto held = calls_.extract(CallId::of(call));
    if (!held) return;
    bytes_ -= held.mapped().copied_bytes;
    for (const TensorSnapshot::Piece& piece : held.mapped().call_snapshot.arguments.pieces) {
      const bool is_last_user = piece.borrowed.use_count() == 2 && piece.borrowed->storage;
      if (is_last_user) give_up(piece.borrowed->storage.unsafeGetStorageImpl());
    }
  }

  [[nodiscard]] bool empty() const { return calls_.empty(); }
  [[nodiscard]] bool is_over_budget() const { return bytes_ > kBudget; }
  [[nodiscard]] bool holds(const c10::StorageImpl* storage) const {
    return storages_.contains(storage);
  }
  // For a storage that is about to be overwritten.
  void give_up(const c10::StorageImpl* storage) {
    auto held_storage = storages_.extract(storage);
    if (!held_storage) return;
    bytes_ -= held_storage.mapped().bytes;
    released.push_back(std::exchange(held_storage.mapped().borrowed->storage, {}));
  }

  // Freeing a storage may need Python's lock, so the caller does that.
  std::vector<c10::Storage> released;

 private:
  struct Held {
    CallSnapshot call_snapshot;
    size_t copied_bytes;
  };
  struct HeldStorage {
    std::shared_ptr<TensorSnapshot::BorrowedStorage> borrowed;
    size_t bytes;
  };

  std::map<CallId, Held> calls_;
  std::unordered_map<const c10::StorageImpl*, HeldStorage> storages_;
  size_t bytes_ = 0;
};

}  // namespace simple_trace::capture
