#pragma once

#include <ATen/core/Tensor.h>

#include "trace/event.h"

namespace simple_trace::dispatch {

// Gives `info` the tensor's figures if they can be read. Without `wait`, a device's come as `late`.
void fill_figures(const at::Tensor& tensor, values::Wanted wanted, bool wait, TensorInfo& info);

}  // namespace simple_trace::dispatch
