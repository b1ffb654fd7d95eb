#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/DeviceGuard.h>

#include <optional>

#include "capture/describe/running_call.h"
#include "stats/cuda/libraries.h"
#include "stats/result_ring.h"

// When the tracer may touch a device other than the CPU, and how. It touches only a device that an
// op has just used, so it never initialises one.
namespace simple_trace::capture {

// False for meta tensors, and for backends such as XLA on which reading a value cuts a graph.
bool runs_eagerly(c10::Device device);
c10::Stream current_stream(c10::Device device);

// The only way to use a device. It makes the device current, and keeps our calls from spoiling
// other threads' graph captures. It refuses in a forked child, at exit, during a capture and after
// an error.
class DeviceAccess {
 public:
  explicit DeviceAccess(c10::Device device);

  // Gap::None if the device may be used.
  [[nodiscard]] stats::Gap obstacle() const { return obstacle_; }
  // CUDA's or ROCm's own handle for the current stream.
  [[nodiscard]] stats::cuda::NativeStream native_stream() const { return native_stream_; }

 private:
  stats::Gap obstacle_;
  stats::cuda::NativeStream native_stream_ = nullptr;
  c10::OptionalDeviceGuard current_;
  std::optional<stats::cuda::RelaxedCapture> relaxed_;
};

// Waits until the stream is idle, and throws the device's error. A stream may be waiting for work
// that this thread has yet to queue, so after ResultRing::kPatience it gives up and returns false.
bool wait_for_stream(const c10::Stream& stream);
// For `sync`. It does nothing if a DeviceAccess would refuse.
void wait_after_op(RunningCall& running);
// See stats::ReadStream::finish.
bool finish_stream(const c10::Stream& stream, stats::Wait how);
// Whether a collective's kernel called it. That may fill the GPU with a kernel that spins until a
// later op signals, so a kernel of ours in front of that op would never run.
bool is_inside_collective(const RunningCall& running);
// False if its stream cannot go on before the program has queued more work.
bool may_wait_for(const RunningCall& running);

// Not every backend can say that a stream is capturing, so Python tells of its captures too.
void count_captures(int change);

// After a device error or a fork, the tracer leaves all devices alone until the program has
// launched a kernel of its own without an error.
void note_kernel_launched();
void note_device_error();
// For an op's error that may be one of those. Some of them leave the device at work.
void note_error_of(const RunningCall& running);
// From now on the result ring is told of every device error, and is emptied before the process
// exits.
void watch_ring(stats::ResultRing& ring);

[[gnu::always_inline]] inline bool may_use_accelerator(const Operator& serving) {
  const c10::BackendComponent backend = serving.keys.highestBackendKey();
  // A subclass may only claim to be on a device.
  return backend > c10::BackendComponent::CPUBit && backend != c10::BackendComponent::MetaBit &&
         !serving.keys.has(c10::DispatchKey::Python);
}
// The accelerator that a call names, by a tensor or as an argument.
std::optional<c10::Device> accelerator_of(const Operator& serving, CallValues& arguments);
// For a call whose parent is on an accelerator. Marks that as having fallen back to the CPU, if
// this op shows that it has.
void note_cpu_fallback(const RunningCall& running);

}  // namespace simple_trace::capture
