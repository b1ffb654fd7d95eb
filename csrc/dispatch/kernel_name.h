#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace simple_trace::dispatch {

struct Kernel {
  c10::DispatchKey key;      // what the trace shows after the arrow
  c10::DispatchKey backend;  // where the op ends up, past any transform
  bool delegates;            // it computes only by calling other ops
};

// Autograd and other layers that hand the same call on are passed over. A transform such as
// autocast or vmap calls the op anew, which shows as a nested line, so it is named.
Kernel kernel_serving(const c10::OperatorHandle& op, c10::DispatchKeySet keys);

bool has_own_kernel(const c10::OperatorHandle& op, c10::DispatchKey key);

}  // namespace simple_trace::dispatch
