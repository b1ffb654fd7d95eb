#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "capture/storages/weak_storage.h"

namespace simple_trace::capture {

// A value for each of some storages, or for each of some offsets in them. A new storage never
// inherits the value of a freed one.
//
// torch does not announce that a storage has been freed, so a sweep must look for those. Each entry
// that it checks has to be earned first, which keeps the cost of a call independent of how many
// storages are alive.
template <class State>
class StorageMap {
 public:
  struct Entry {
    WeakStorage reference;
    int64_t offset;
    State state;

    // Unless the reference has expired, the storage may be read too.
    [[nodiscard]] const c10::StorageImpl* address() const { return reference._unsafe_get_target(); }
  };

  // Oldest first. Some may have been freed since the last sweep.
  [[nodiscard]] std::span<const Entry> entries() const { return entries_; }
  [[nodiscard]] size_t size() const { return entries_.size(); }

  // What these two return is valid until the next change. The first gives null if there is none.
  State* find(const c10::StorageImpl* storage, int64_t offset = 0) {
    const auto found = places_.find({storage, offset});
    return found != places_.end() ? &entries_[found->second].state : nullptr;
  }
  // Also returns whether the entry is new.
  std::pair<State*, bool> find_or_add(const c10::Storage& storage, int64_t offset = 0) {
    const c10::StorageImpl* address = storage.unsafeGetStorageImpl();
    const auto [place, is_new] = places_.emplace(Key{address, offset}, entries_.size());
    if (is_new) {
      entries_.push_back({storage.getWeakStorageImpl(), offset, State{}});
      // A large one must be dropped soon, as WeakStorage explains, and took long to fill.
      const bool is_in_heap = address->device_type() == c10::kCPU;
      earn(kChecksPerEntry + (is_in_heap ? storage_bytes(*address) / kBytesPerCheck : 0));
    }
    return {&entries_[place->second].state, is_new};
  }

  void earn(size_t checks) { earned_ += checks; }
  [[nodiscard]] bool is_sweep_due() const { return earned_ > size(); }

  // Among the newest `count` entries, gives each of a freed storage to `on_freed` and removes it,
  // and gives the others to `on_living`. Returns whether that was all of them.
  template <class OnFreed, class OnLiving>
  bool sweep_newest(size_t count, const OnFreed& on_freed, const OnLiving& on_living) {
    const size_t first = size() - std::min(count, size());
    size_t kept = first;
    for (size_t i = first; i < size(); ++i) {
      if (i + kAhead < size()) __builtin_prefetch(entries_[i + kAhead].address());
      Entry& entry = entries_[i];
      const Key key{entry.address(), entry.offset};
      if (entry.reference.expired()) {
        places_.erase(key);
        on_freed(entry);
        continue;
      }
      on_living(entry);
      if (kept != i) {
        places_[key] = kept;
        entries_[kept] = std::move(entry);
      }
      ++kept;
    }
    entries_.erase(entries_.begin() + static_cast<ptrdiff_t>(kept), entries_.end());
    if (first == 0) earned_ = 0;
    return first == 0;
  }
  template <class OnFreed>
  void sweep_if_due(const OnFreed& on_freed) {
    if (is_sweep_due()) sweep_newest(size(), on_freed, ignore);
  }
  // For a map that may lose entries. When it reaches `limit` with over half of them living, it is
  // emptied, and only then does this return true.
  bool keep_within(size_t limit) {
    const bool is_full = size() >= limit;
    if (is_full || is_sweep_due()) sweep_newest(size(), ignore, ignore);
    if (!is_full || size() <= limit / 2) return false;
    *this = {};
    return true;
  }

 private:
  static constexpr size_t kChecksPerEntry = 2;
  static constexpr int64_t kBytesPerCheck = 1024;
  static constexpr size_t kAhead = 8;

  using Key = std::pair<const c10::StorageImpl*, int64_t>;
  struct HashOfKey {
    size_t operator()(const Key& key) const { return storage_number(key.first) + key.second; }
  };

  static void ignore(Entry& /*entry*/) {}

  std::vector<Entry> entries_;
  ska::flat_hash_map<Key, size_t, HashOfKey> places_;
  size_t earned_ = 0;
};

}  // namespace simple_trace::capture
