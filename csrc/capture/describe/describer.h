#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <vector>

#include "capture/describe/running_call.h"
#include "event/call.h"

namespace simple_trace::capture {

inline constexpr size_t kMaxPlainItems = 256;  // lists of tensors are never cut

Symbol dtype_name(c10::ScalarType dtype);
Symbol layout_name(c10::Layout layout);

// The tensor whose TensorImpl has this address.
inline at::Tensor tensor_at(void* impl) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::Tensor(Pointer::reclaim_copy(static_cast<c10::TensorImpl*>(impl)));
}

// For std::visit, on a value that comes from Python.
struct ToIValue {
  c10::IValue operator()(std::monostate /*none*/) const { return {}; }
  c10::IValue operator()(void* impl) const { return tensor_at(impl); }
  c10::IValue operator()(const auto& plain) const { return plain; }
};

// A tensor's device, without asking a subclass that overrides it.
c10::Device own_device(const at::Tensor& tensor);

struct AutogradFlags {
  bool is_trainable;
  bool is_in_graph;
};
AutogradFlags autograd_flags(const at::TensorBase& tensor);

// Describes any kind of tensor from its own fields, because asking a subclass would run its Python.
class TensorDescriber {
 public:
  // `out` must be empty.
  void describe(const at::Tensor& tensor, TensorInfo& out);

 private:
  void note_dtype(caffe2::TypeMeta dtype);
  void note_device(c10::Device device);
  void describe_unusual(const at::Tensor& tensor, TensorInfo& out);
  Symbol form_of(const at::Tensor& tensor);

  caffe2::TypeMeta last_dtype_ = caffe2::TypeMeta::Make<float>();
  Symbol last_dtype_name_ = dtype_name(c10::kFloat);
  c10::Device last_device_{c10::kCPU};
  Symbol last_device_name_{"cpu"};
  SymbolCache symbols_;
};

// A tensor, and the position of the value that describes it.
struct DescribedTensor {
  const at::Tensor* tensor;
  size_t position;
};

// Turns one thread's arguments and results into plain descriptions. It runs no op and no Python.
class Describer {
 public:
  // These fill in `running.call`. What they return is valid until the next use of this object.
  const std::vector<DescribedTensor>& add_arguments(RunningCall& running,
                                                    c10::ArrayRef<c10::IValue> arguments);
  const std::vector<DescribedTensor>& add_results(RunningCall& running,
                                                  c10::ArrayRef<c10::IValue> returned);

 private:
  // `declared` is null for a returned value or an item of a list.
  void add_item(Values& out, const c10::IValue& value, const Schema::Argument* declared);
  void add_items(Values& out, c10::ArrayRef<c10::IValue> items);
  void add_tensor(Values& out, const at::Tensor& tensor, const Schema::Argument* declared);

  TensorDescriber tensor_describer_;
  std::vector<DescribedTensor> tensors_;
};

}  // namespace simple_trace::capture
