#include "capture/collectors/stats/accelerator.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <cstdlib>

#include "base/other_threads.h"
#include "capture/describe/describer.h"
#include "session/switches.h"

namespace simple_trace::capture {
namespace {

using stats::Gap;
using stats::cuda::Streams;

std::atomic<bool> exiting{false};
std::atomic<bool> device_has_failed{false};
std::atomic<uint32_t> forks_at_last_kernel{0};

// Use it under process::mutex().
std::vector<stats::ResultRing*>& watched_rings() {
  return process::per_process([] { return std::vector<stats::ResultRing*>(); });
}

Gap process_obstacle() {
  if (forks_at_last_kernel != process::forks) return Gap::Forked;
  return device_has_failed ? Gap::DeviceError : exiting ? Gap::NeverArrived : Gap::None;
}

// Older versions of torch cannot tell.
template <class Stream>
bool backend_is_capturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    return false;
  }
}

}  // namespace

bool runs_eagerly(c10::Device device) {
  return device.is_cuda() || device.is_xpu() || device.is_mps() || device.is_hip() ||
         device.is_mtia() || device.is_privateuseone();
}

c10::Stream current_stream(c10::Device device) {
  const c10::impl::VirtualGuardImpl backend(device.type());
  return backend.getStream(device.has_index() ? device : backend.getDevice());
}

DeviceAccess::DeviceAccess(c10::Device device)
    : obstacle_(runs_eagerly(device) ? process_obstacle() : Gap::Unreadable) {
  if (obstacle_ != Gap::None) return;
  const c10::Stream stream = current_stream(device);
  current_.reset_device(stream.device());
  if (!device.is_cuda()) {
    if (backend_is_capturing(stream)) obstacle_ = Gap::Captured;
    return;
  }
  const Streams* streams = Streams::get();
  if (streams == nullptr || streams->current(stream.device_index(), &native_stream_) != 0) {
    obstacle_ = Gap::Unreadable;
    return;
  }
  int status = 0;
  if (const int error = streams->is_capturing(native_stream_, &status); error != 0) {
    obstacle_ = stats::cuda::take_failure(error).gap;
    if (obstacle_ == Gap::DeviceError) note_device_error();
  } else if (status != 0) {
    obstacle_ = Gap::Captured;
  } else {
    relaxed_.emplace(*streams);
  }
}

void wait_for_stream(c10::Device device) {
  const DeviceAccess access(device);
  if (access.obstacle() == Gap::None) current_stream(device).synchronize();
}

bool finish_stream(const c10::Stream& stream, stats::Wait how) {
  const bool in_op = how == stats::Wait::InOp;
  try {
    if (!stream.device().is_cuda()) {
      if (process_obstacle() != Gap::None || backend_is_capturing(stream)) return false;
      // Some backends make progress only while they are waited for, and that has no time limit.
      if (!in_op)
        return finish_on_another_thread([stream] { stream.synchronize(); },
                                        stats::ResultRing::kPatience);
      stream.synchronize();
      return true;
    }
    // Another thread's stream may be destroyed, or start a capture, at any moment.
    if (!in_op || current_stream(stream.device()) != stream) return false;
    const DeviceAccess access(stream.device());
    if (access.obstacle() != Gap::None) return false;
    // This bypasses torch, whose sync debug mode would blame the program for the wait.
    if (const int error = Streams::get()->synchronize(access.native_stream()); error != 0)
      throw stats::cuda::take_failure(error);
  } catch (const std::exception&) {
    note_device_error();
  }
  return true;
}

void note_kernel_launched() {
  if (process_obstacle() == Gap::None) [[likely]]
    return;
  device_has_failed = false;
  forks_at_last_kernel = process::forks.load();
}

void note_device_error() {
  device_has_failed = true;
  const std::lock_guard lock(process::mutex());
  for (stats::ResultRing* ring : watched_rings()) ring->device_failed();
}

void watch_ring(stats::ResultRing& ring) {
  const std::lock_guard lock(process::mutex());
  watched_rings().push_back(&ring);
  // Registered after the device's own exit handlers, so it runs before them.
  (void)std::atexit([] {
    flush_all_sessions();
    exiting = true;
  });
}

std::optional<c10::Device> accelerator_of(const Operator& serving, CallValues& arguments) {
  if (serving.op->is(Op::kReplay)) return c10::Device(c10::kCUDA);
  if (!may_use_accelerator(serving)) return std::nullopt;
  std::optional<c10::Device> found;
  const auto consider = [&](c10::Device device) {
    if (!device.is_cpu() && !device.is_meta()) found = device;
  };
  for (const c10::IValue& argument : arguments.boxed()) {
    if (argument.isDevice()) consider(argument.toDevice());
    for_each_tensor(argument, [&](const at::Tensor& tensor) { consider(own_device(tensor)); });
  }
  return found;
}

// torch's cpu_fallback begins with aten::_to_cpu. A hand-written fallback calls the same op again.
void note_cpu_fallback(const RunningCall& running) {
  RunningCall* parent = running.parent;
  const Op& inner = *running.call.op;
  const Op& outer = *parent->call.op;
  const bool again_on_cpu = running.serving.backend == c10::DispatchKey::CPU &&
                            inner.name_without_overload() == outer.name_without_overload() &&
                            !outer.is(Op::kAllocation | Op::kView) && !outer.has(Fact::Copies);
  if (again_on_cpu || inner.has(Fact::BeginsCpuFallback)) parent->call.fell_back_to_cpu = true;
}

}  // namespace simple_trace::capture
