#include "capture/collectors/stats/accelerator.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <cstdlib>
#include <unordered_map>

#include "base/messages.h"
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
std::atomic<int> open_captures{0};

// Use it under process::mutex().
std::vector<stats::ResultRing*>& watched_rings() {
  return process::per_process([] { return std::vector<stats::ResultRing*>(); });
}

Gap process_obstacle() {
  if (forks_at_last_kernel != process::forks) return Gap::Forked;
  return device_has_failed ? Gap::DeviceError : exiting ? Gap::NeverArrived : Gap::None;
}

// For any device but CUDA's.
template <class Stream>
bool may_be_capturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {  // older versions of torch cannot tell
    if (stream.is_capturing()) return true;
  }
  return open_captures > 0;
}

// Another thread does the waiting, since some backends make progress only while they are waited
// for, and none can wait with a time limit.
bool wait_with_patience(const c10::Stream& stream, std::function<void()> synchronize) {
  // Each is alive for as long as a thread that was abandoned still waits for that stream.
  using Waiters = std::unordered_map<c10::Stream, std::weak_ptr<void>>;
  std::unique_lock lock(process::mutex());
  Waiters& abandoned = process::per_process([] { return Waiters(); });
  std::erase_if(abandoned, [](const auto& entry) { return entry.second.expired(); });
  if (abandoned.contains(stream)) return false;
  lock.unlock();
  const auto waiter = std::make_shared<std::function<void()>>(std::move(synchronize));
  const auto wait = [waiter, is_cuda = stream.device().is_cuda()] {
    std::optional<stats::cuda::RelaxedCapture> relaxed;
    if (is_cuda) relaxed.emplace(*Streams::get());
    (*waiter)();
  };
  if (finish_on_another_thread(wait, stats::ResultRing::kPatience)) return true;
  report_later(c10::str("a stream of ", stream.device(), " has not finished for ",
                        stats::ResultRing::kPatience.count(),
                        " s, so the tracer does not wait for it again until it has; meanwhile its "
                        "statistics and errors may come late or not at all"));
  lock.lock();
  abandoned[stream] = waiter;
  return false;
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
    if (may_be_capturing(stream)) obstacle_ = Gap::Captured;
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

bool wait_for_stream(const c10::Stream& stream) {
  return wait_with_patience(stream, [stream] { stream.synchronize(); });
}

void wait_after_op(RunningCall& running) {
  if (!may_wait_for(running)) return;
  const DeviceAccess access(*running.accelerator);
  if (access.obstacle() == Gap::None && !wait_for_stream(current_stream(*running.accelerator)))
    running.copies_late = true;
}

bool finish_stream(const c10::Stream& stream, stats::Wait how) {
  try {
    if (!stream.device().is_cuda())
      return process_obstacle() == Gap::None && !may_be_capturing(stream) &&
             wait_for_stream(stream);
    // Another thread's stream may be destroyed, or start a capture, at any moment.
    if (how != stats::Wait::InOp || current_stream(stream.device()) != stream) return false;
    const DeviceAccess access(stream.device());
    // This bypasses torch, whose sync debug mode would blame the program for the wait.
    const auto synchronize = [device = stream.device(), native = access.native_stream()] {
      const c10::DeviceGuard current(device);
      if (const int error = Streams::get()->synchronize(native); error != 0)
        throw stats::cuda::take_failure(error);
    };
    return access.obstacle() == Gap::None && wait_with_patience(stream, synchronize);
  } catch (const std::exception&) {
    note_device_error();
    return true;
  }
}

bool is_inside_collective(const RunningCall& running) {
  for (const RunningCall* inner = &running; inner->inside_kernel; inner = inner->parent) {
    if (inner->parent->call.op->is(Op::kCollective)) return true;
  }
  return false;
}

bool may_wait_for(const RunningCall& running) {
  return !running.call.op->has(Fact::AwaitsSignals) && !is_inside_collective(running);
}

void count_captures(int change) {
  open_captures += change;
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

void note_error_of(const RunningCall& running) {
  const auto is_at_work = [](c10::Device device) {
    try {
      const DeviceAccess access(device);
      if (access.obstacle() == Gap::None) current_stream(device).query();
      return access.obstacle() == Gap::None;
    } catch (const std::exception&) {
      return false;  // once CUDA has failed, every call does
    }
  };
  const std::optional<c10::Device>& device = running.accelerator;
  if (!device || !device->is_cuda() || !is_at_work(*device)) note_device_error();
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
  if (serving.op->is(Op::kReplay)) {
    const std::string_view name = serving.op->name.text();  // "xpu::graph_replay"
    return c10::Device(std::string(name.substr(0, name.find(':'))));
  }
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
