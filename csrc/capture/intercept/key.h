#pragma once

#include <ATen/record_function.h>
#include <c10/core/DispatchKeySet.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "capture/describe/running_call.h"

// Ops are intercepted by a fallback on a dispatch key, and by an observer for those that miss it.
namespace simple_trace::capture {

// Code outside PyTorch cannot add a dispatch key, so the tracer takes an unused one near the top.
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
inline constexpr c10::DispatchKeySet kBelowKey{c10::DispatchKeySet::FULL_AFTER, kKey};

// torch's headers give each translation unit a static table that is made at its first use. It is
// made on loading instead, so that no fork can come in the middle (see base/leaked_singleton.h).
[[maybe_unused]] static const auto& dispatch_table_offsets = c10::offsetsAndMasks();

// Whether the calling thread includes or excludes the key. Ops reach the fallback only while the
// key is active, which means included and not excluded.
struct KeyState {
  bool included = false;
  bool excluded = false;

  static KeyState get() {
    const auto local = c10::impl::tls_local_dispatch_key_set();
    return {local.included_.has(kKey), local.excluded_.has(kKey)};
  }
  void set() const {
    c10::impl::tls_set_dispatch_key_included(kKey, included);
    c10::impl::tls_set_dispatch_key_excluded(kKey, excluded);
  }
  [[nodiscard]] bool is_active() const { return included && !excluded; }
};

// The keys that the dispatcher would take from these arguments and the thread.
inline c10::DispatchKeySet keys_of(c10::ArrayRef<c10::IValue> arguments) {
  const auto local = c10::impl::tls_local_dispatch_key_set();
  c10::DispatchKeySet keys = local.included_;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) { keys = keys | tensor.key_set(); });
  }
  return (keys - local.excluded_) & kBelowKey;
}

inline void include_key(bool included) {
  c10::impl::tls_set_dispatch_key_included(kKey, included);
}

// Registers the fallback permanently, because dispatch tables cannot be changed safely while ops
// run. Returns false if another library holds the key.
bool register_fallback();
// The observer is a RecordFunction callback for ops that arrive without the key: on threads that
// never included it, under __torch_dispatch__, and in compiled code. Hold process::mutex().
void set_observer(bool on);
// torch looks up its callbacks before every op, and any callback in the answer makes it box the
// arguments and copy the results. That would cost more than all of tracing, for ops that the
// observer ignores. A thread cannot switch off one global callback, so this takes it out of the
// answer instead.
std::optional<at::StepCallbacks> callbacks_that_matter(at::RecordScope scope);

}  // namespace simple_trace::capture
