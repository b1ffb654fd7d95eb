#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/Storage.h>

namespace simple_trace::capture {

// It lets the data be freed as usual, but keeps another storage from taking the address.
//
// Drop it soon after it expires. The small StorageImpl that it keeps often lies right beside the
// data, whose gap glibc then cannot merge or use for an aligned block of the same size. That made a
// small ResNet take 400 MB more.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// Null if it has no storage.
inline c10::StorageImpl* storage_impl_of(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// What events call the storage.
inline uint64_t storage_number(const c10::StorageImpl* storage) {
  return reinterpret_cast<uintptr_t>(storage) / 16;
}

// 0 if its size is symbolic.
inline int64_t storage_bytes(const c10::StorageImpl& storage) {
  const c10::SymInt bytes = storage.sym_nbytes();
  return bytes.is_heap_allocated() ? 0 : bytes.as_int_unchecked();
}

}  // namespace simple_trace::capture
