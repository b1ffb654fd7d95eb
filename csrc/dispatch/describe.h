#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "dispatch/describe_tensor.h"
#include "dispatch/frame.h"
#include "trace/event.h"

namespace simple_trace::dispatch {

// A tensor, and the position of the value that describes it.
struct DescribedTensor {
  const at::Tensor* tensor;
  size_t position;
};

// Turns one thread's arguments and results into plain descriptions. It runs no op and no Python.
class Describer {
 public:
  // These fill in the frame's call. What they return is valid until the next use of this object.
  const std::vector<DescribedTensor>& add_arguments(Frame& frame,
                                                    c10::ArrayRef<c10::IValue> arguments);
  const std::vector<DescribedTensor>& add_results(Frame& frame,
                                                  c10::ArrayRef<c10::IValue> returned);

 private:
  // `declared` is null for a returned value or an item of a list.
  void add_item(Values& out, const c10::IValue& value, const Schema::Argument* declared);
  void add_items(Values& out, c10::ArrayRef<c10::IValue> items);
  void add_tensor(Values& out, const at::Tensor& tensor, Symbol name);

  TensorDescriber tensor_describer_;
  std::vector<DescribedTensor> tensors_;
};

}  // namespace simple_trace::dispatch
