#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "capture/keep/call_snapshot.h"

namespace simple_trace::capture {

// The calls whose statistics a device has yet to deliver, so that nobody knows whether they are at
// fault. Their arguments stay borrowed meanwhile, which costs no copy.
class HeldCalls {
 public:
  static constexpr size_t kBudget = 512 << 20;

  void add(const Call& call, CallSnapshot call_snapshot);
  // Null if it is not held.
  [[nodiscard]] const CallSnapshot* find(const Call& call) const;
  void release(const Call& call);

  [[nodiscard]] bool empty() const { return calls_.empty(); }
  [[nodiscard]] bool is_over_budget() const { return bytes_ > kBudget; }
  [[nodiscard]] bool holds(const c10::StorageImpl* storage) const {
    return storages_.contains(storage);
  }
  // For a storage that is about to be overwritten.
  void give_up(const c10::StorageImpl* storage);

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
