#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "capture/describe/operators.h"
#include "capture/storages/weak_storage.h"
#include "session/thread_state.h"

namespace simple_trace::capture {

// How an op uses a few elements of a large first argument. See collectors/stats/touched.h.
struct Touch {
  enum Kind : uint8_t { None, Gathers, Overwrites, Updates };

  Kind kind = None;
  std::function<at::Tensor()> pick{};  // the elements that it writes to
};

// An op that is running on this thread.
struct RunningCall {
  Call call;
  Digest digest;               // of its arguments, if the sink takes that
  int64_t started_ns = 0;      // from which its duration counts
  ThreadSink* sink = nullptr;  // null if the op and all inside it are kept out of the trace
  std::shared_ptr<ThreadSink> own_sink;  // the same, unless its parent keeps that alive
  Operator serving{};
  Schema outside_schema;  // what `serving` points to, for an OutsideOp
  ThreadState* thread = nullptr;
  RunningCall* parent = nullptr;
  std::unique_ptr<RunningCall> child;  // kept for the next, so that its buffers are too
  size_t layer = 0;                    // see ThreadState::InLayer
  // The same op in the layers next to it.
  RunningCall* outer = nullptr;
  RunningCall* inner = nullptr;
  bool has_marked_module_call = false;  // it or an outer one: see PythonHooks::mark_module_call
  bool wanted = false;                  // by any consumer
  // One of torch's kernels called it, and may be handing it buffers that are only partly filled.
  bool inside_kernel = false;
  bool has_collected = false;  // some of the members below may hold something
  bool is_sampled = false;     // see collectors/training/in_place_update_sampler.h
  bool has_snapshot = false;   // see collectors/dumps/snapshot_store.h
  uint64_t readings_before = 0;
  std::optional<c10::Device> accelerator;
  bool copies_late = false;    // what it copies from the accelerator arrives after it has returned
  bool copies_opaque = false;  // it copies a tensor that holds no values
  // The arguments that it writes to, by position.
  std::vector<std::pair<size_t, c10::MaybeOwned<c10::IValue>>> written;
  struct Unread {
    size_t position;  // of its value
    at::Tensor tensor;
    stats::Role role;
  };
  // Inputs that are read together with the results, if at all.
  std::vector<Unread> unread;
  Touch touch;
  std::string nested_error;
  // These keep the numbers in `call.freed` from being reused before the consumers have seen them.
  std::vector<WeakStorage> freed;
};

// Calls `visit` with each defined tensor in an argument or result.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

}  // namespace simple_trace::capture
