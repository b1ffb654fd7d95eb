#include "dispatch/measure/known_storages.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/lasting.h"
#include "dispatch/describe/describer.h"
#include "dispatch/measure/accelerator.h"

namespace simple_trace::dispatch {

bool KnownStorages::Entry::was_written_on_another_stream(c10::Device device) const {
  return stream && *stream != current_stream(device).id();
}

KnownStorages& KnownStorages::instance() {
  return lasting([] { return KnownStorages(); });
}

std::optional<std::vector<uint64_t>> KnownStorages::take_survivors(uint64_t session) {
  const std::lock_guard lock(process::mutex());
  KnownStorages& known = instance();
  if (known.session_ != session || !std::exchange(known.has_news_, false)) return std::nullopt;
  std::vector<uint64_t> alive;
  for (const auto& [address, entry] : known.entries_) {
    if (!entry.reference.expired()) alive.push_back(storage_number(address));
  }
  std::ranges::sort(alive);
  return alive;
}

KnownStorages& KnownStorages::of_session(uint64_t session) {
  KnownStorages& known = instance();
  if (std::exchange(known.session_, session) != session) known.entries_.clear();
  return known;
}

std::pair<KnownStorages::Entry*, bool> KnownStorages::meet(const c10::Storage& storage,
                                                           RunningCall& running) {
  has_news_ = true;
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

}  // namespace simple_trace::dispatch
