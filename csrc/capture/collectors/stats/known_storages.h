#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>
#include <c10/util/flat_hash_map.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "capture/collectors/stats/accelerator.h"
#include "capture/describe/describer.h"
#include "capture/describe/running_call.h"
#include "capture/describe/weak_storage.h"

namespace simple_trace::capture {

// The storages that a session's ops have used, on any thread. Use it under process::mutex().
class KnownStorages final : public UsedStorages {
 public:
  // Why a storage's values are not there yet.
  enum class Awaits : uint8_t { Nothing, FirstWrite, Collective, CopyToHost };

  struct Entry {
    WeakStorage reference;
    uint64_t read_in = 0;  // the epoch in which all its values had their statistics, or 0
    Awaits awaits = Awaits::Nothing;
    std::optional<c10::StreamId> stream{};  // that last wrote to it

    [[nodiscard]] bool is_in_flight() const {
      return awaits == Awaits::Collective || awaits == Awaits::CopyToHost;
    }
    // If so, the write may not have happened yet when the current stream reads it.
    [[nodiscard]] bool was_written_on_another_stream(c10::Device device) const {
      return stream && *stream != current_stream(device).id();
    }
  };

  static KnownStorages& of(Session& session) {
    if (!session.storages) session.storages = std::make_unique<KnownStorages>();
    return static_cast<KnownStorages&>(*session.storages);
  }

  void add_living_to(std::vector<uint64_t>& storages) const override {
    for (const auto& [address, entry] : entries_) {
      if (!entry.reference.expired()) storages.push_back(storage_number(address));
    }
  }

  // Returns the entry, which is valid until the next call, and whether it is new. Any storages that
  // it finds to have been freed are noted in `running`.
  std::pair<Entry*, bool> note_use(const c10::Storage& storage, RunningCall& running) {
    has_news = true;
    const c10::StorageImpl* address = storage.unsafeGetStorageImpl();
    if (const auto found = entries_.find(address); found != entries_.end())
      return {&found->second, false};
    credit_ += 2 + checks_earned_by(*address);
    if (credit_ > entries_.size() + kFewestChecks) {
      for (auto entry = entries_.begin(); entry != entries_.end();) {
        if (entry->second.reference.expired()) {
          running.call.freed.push_back(storage_number(entry->first));
          running.freed.push_back(std::move(entry->second.reference));
          entry = entries_.erase(entry);
        } else {
          ++entry;
        }
      }
      credit_ = 0;
    }
    return {&entries_.emplace(address, Entry{storage.getWeakStorageImpl()}).first->second, true};
  }

  // Null if no op has used the storage.
  Entry* find(const c10::Storage& storage) {
    const auto found = entries_.find(storage.unsafeGetStorageImpl());
    return found != entries_.end() ? &found->second : nullptr;
  }

  // A new epoch begins with each graph replay, because a replay may change anything on a device.
  uint64_t epoch = 1;

 private:
  static constexpr size_t kFewestChecks = 64;

  ska::flat_hash_map<const c10::StorageImpl*, Entry> entries_;
  size_t credit_ = 0;  // how many entries may be checked
};

}  // namespace simple_trace::capture
