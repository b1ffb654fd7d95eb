#pragma once

#include <ATen/core/Tensor.h>

#include "trace/event.h"

namespace simple_trace::dispatch {

Symbol dtype_name(c10::ScalarType dtype);
Symbol layout_name(c10::Layout layout);

inline uint64_t storage_number(const c10::StorageImpl* storage) {
  return reinterpret_cast<uintptr_t>(storage) / 16;
}

// A tensor's device, without asking a subclass that overrides it.
c10::Device own_device(const at::Tensor& tensor);

// Describes any kind of tensor from its own fields: asking a subclass would run its Python.
class TensorDescriber {
 public:
  void describe(const at::Tensor& tensor, TensorInfo& out);

 private:
  Symbol form_of(const at::Tensor& tensor);

  c10::Device last_device_{c10::kCPU};
  Symbol last_device_name_{"cpu"};
  SymbolCache symbols_;
};

}  // namespace simple_trace::dispatch
