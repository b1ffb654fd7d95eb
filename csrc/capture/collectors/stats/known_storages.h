#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "capture/collectors/stats/accelerator.h"
#include "capture/collectors/stats/casts.h"
#include "capture/describe/running_call.h"
#include "capture/storages/storage_map.h"

namespace simple_trace::capture {

// The storages that a session's ops have used, on any thread. Use it under process::mutex().
class KnownStorages final : public UsedStorages {
 public:
  // Why a storage's values are not there yet. An opaque one has none until it is overwritten.
  enum class Awaits : uint8_t { Nothing, FirstWrite, Collective, CopyToHost, Opaque };

  struct Entry {
    uint64_t read_in = 0;  // the epoch in which all its values had their statistics, or 0
    Awaits awaits = Awaits::Nothing;
    std::optional<c10::StreamId> stream{};  // that last wrote to it
    CastSource as_source{};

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
    for (const auto& entry : map_.entries()) {
      if (!entry.reference.expired()) storages.push_back(storage_number(entry.address()));
    }
  }

  // Returns the entry, which is valid until the next call, and whether it is new. Any storages that
  // it finds to have been freed are noted in `running`.
  std::pair<Entry*, bool> note_use(const c10::Storage& storage, RunningCall& running) {
    has_news = true;
    map_.sweep_if_due([&](StorageMap<Entry>::Entry& freed) {
      running.call.freed.push_back(storage_number(freed.address()));
      running.freed.push_back(std::move(freed.reference));
    });
    return map_.find_or_add(storage);
  }

  // Null if no op has used the storage.
  Entry* find(const c10::Storage& storage) { return map_.find(storage.unsafeGetStorageImpl()); }

  // A new epoch begins with each graph replay, because a replay may change anything on a device.
  uint64_t epoch = 1;

 private:
  StorageMap<Entry> map_;
};

}  // namespace simple_trace::capture
