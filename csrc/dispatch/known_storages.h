#pragma once

#include <c10/core/Storage.h>
#include <c10/util/flat_hash_map.h>

#include <cstdint>

namespace simple_trace::dispatch {

// The storages that a session's ops have used, on any thread. Use it under process::mutex().
class KnownStorages {
 public:
  struct Entry {
    // It lets the data be freed as usual, but keeps another storage from taking the address.
    c10::weak_intrusive_ptr<c10::StorageImpl> reference;
    bool shown = false;  // all its values have had their figures
  };

  // Emptied whenever the session is another than last time.
  static KnownStorages& of_session(uint64_t session);

  // The entry, which is valid until the next call, and whether it was made now.
  std::pair<Entry*, bool> meet(const c10::Storage& storage);

 private:
  uint64_t session_ = 0;
  ska::flat_hash_map<const c10::StorageImpl*, Entry> entries_;
  size_t sweep_at_ = 0;
};

}  // namespace simple_trace::dispatch
