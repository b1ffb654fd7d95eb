#include "capture/measure/known_storages.h"

#include <utility>

#include "capture/describe/describer.h"
#include "capture/measure/accelerator.h"

namespace simple_trace::capture {

bool KnownStorages::Entry::was_written_on_another_stream(c10::Device device) const {
  return stream && *stream != current_stream(device).id();
}

KnownStorages& KnownStorages::of(Session& session) {
  if (!session.storages) session.storages = std::make_unique<KnownStorages>();
  return static_cast<KnownStorages&>(*session.storages);
}

void KnownStorages::add_living_to(std::vector<uint64_t>& storages) const {
  for (const auto& [address, entry] : entries_) {
    if (!entry.reference.expired()) storages.push_back(storage_number(address));
  }
}

std::pair<KnownStorages::Entry*, bool> KnownStorages::note_use(const c10::Storage& storage,
                                                               RunningCall& running) {
  has_news = true;
  const c10::StorageImpl* address = storage.unsafeGetStorageImpl();
  if (const auto found = entries_.find(address); found != entries_.end())
    return {&found->second, false};
  if (entries_.size() >= sweep_at_) {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      if (entry->second.reference.expired()) {
        running.call.freed.push_back(storage_number(entry->first));
        running.freed.push_back(std::move(entry->second.reference));
        entry = entries_.erase(entry);
      } else {
        ++entry;
      }
    }
    sweep_at_ = 2 * entries_.size() + 64;
  }
  return {&entries_.emplace(address, Entry{storage.getWeakStorageImpl()}).first->second, true};
}

KnownStorages::Entry* KnownStorages::find(const c10::Storage& storage) {
  const auto found = entries_.find(storage.unsafeGetStorageImpl());
  return found != entries_.end() ? &found->second : nullptr;
}

}  // namespace simple_trace::capture
