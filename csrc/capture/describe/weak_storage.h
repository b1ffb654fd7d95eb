#pragma once

#include <c10/core/StorageImpl.h>

namespace simple_trace::capture {

// It lets the data be freed as usual, but keeps another storage from taking the address.
//
// Drop it soon after it expires. The small StorageImpl that it keeps often lies right beside the
// data, whose gap glibc then cannot merge or use for an aligned block of the same size. That made a
// small ResNet take 400 MB more.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// How many references a table may check for having gained this storage, so that it drops them soon.
// It is a small share of the time that it takes to fill the storage.
inline size_t checks_earned_by(const c10::StorageImpl& storage) {
  constexpr size_t kBytesPerCheck = 1024;
  const c10::SymInt bytes = storage.sym_nbytes();
  const bool is_in_heap = storage.device_type() == c10::kCPU && !bytes.is_heap_allocated();
  return is_in_heap ? bytes.as_int_unchecked() / kBytesPerCheck : 0;
}

}  // namespace simple_trace::capture
