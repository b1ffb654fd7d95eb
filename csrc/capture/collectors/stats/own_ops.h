#pragma once

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

#include "capture/global_callback.h"
#include "session/thread_state.h"

namespace simple_trace::capture {

// While it lives, the tracer's own ops go straight to their kernels, unseen by the trace, autograd,
// autocast, dispatch modes and the profiler.
class OwnOps {
 public:
  OwnOps() {
    if (callbacks_can_change()) unprofiled_.emplace();
  }

 private:
  using Key = c10::DispatchKey;
  static constexpr c10::DispatchKeySet kKept =
      c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, Key::BackendSelect) |
      c10::DispatchKeySet({Key::BackendSelect, Key::Conjugate, Key::Negative});

  Muted untraced_;
  std::optional<at::DisableRecordFunctionGuard> unprofiled_;
  c10::impl::ForceDispatchKeyGuard direct_{c10::DispatchKeySet(Key::BackendSelect),
                                           c10::DispatchKeySet(c10::DispatchKeySet::FULL) - kKept};
};

}  // namespace simple_trace::capture
