#include "capture/collectors/stats/device_reader.h"

#include <ATen/detail/CUDAHooksInterface.h>

#include <map>
#include <mutex>

#include "base/messages.h"
#include "base/text.h"
#include "capture/collectors/stats/accelerator.h"
#include "capture/collectors/stats/copying_reader.h"
#include "capture/collectors/stats/torch_op_reader.h"
#include "capture/describe/tensor_memory.h"
#include "event/gaps.h"
#include "stats/cuda/kernel_reader.h"

namespace simple_trace::capture {
namespace {

using stats::Gap;
namespace cuda = stats::cuda;

// How one device is read, which is decided at its first tensor. It is never destroyed.
class DeviceReader {
 public:
  static DeviceReader& of(Symbol device_name) {
    const std::lock_guard lock(process::mutex());
    return process::per_process(
        [] { return std::map<uint32_t, DeviceReader>(); })[device_name.id()];
  }

  QueuedRead read(std::span<TensorRequest> requests, Symbol name, const DeviceAccess& access,
                  const Needs& needs) {
    const c10::Stream stream = current_stream(requests.front().tensor.device());
    const auto finish = [stream](stats::Wait how) { return finish_stream(stream, how); };
    choose_once(stream, name);
    if (copies_) return {nullptr, read_by_copying(requests, name)};
    if (torch_ops_) {
      return {&torch_ops_->ring(), torch_ops_->read(requests, name, /*learns=*/needs.exact_stats,
                                                    {static_cast<uint64_t>(stream.id()), finish})};
    }
    c10::SmallVector<cuda::KernelRequest, 8> views;
    for (TensorRequest& request : requests) {
      const stats::StridedView view = strided_view(request.tensor);
      // A misaligned load would stop the GPU with an error.
      if (reinterpret_cast<uintptr_t>(view.data) % width_of(view.scalar) != 0)
        throw cuda::CudaError(Gap::Unreadable, "a tensor is not aligned");
      views.push_back({view, request.wanted, request.role});
    }
    return {&kernel_->ring(), kernel_->read(views, access.native_stream(), finish)};
  }

  // After running out of memory, a device is left alone until tracing is next switched.
  std::atomic<uint64_t> short_of_memory_in{0};

 private:
  void choose_once(const c10::Stream& stream, Symbol name) {
    const std::lock_guard lock(choosing_);
    if (kernel_ || torch_ops_ || copies_) return;
    const c10::Device device = stream.device();
    copies_ = !device.is_cuda() && needs_blocking_copies(stream);
    if (copies_) return;
    if (device.is_cuda() && !at::detail::getCUDAHooks().hasROCM()) {
      try {
        return watch_ring(kernel_.emplace(device.index()).ring());
      } catch (const std::runtime_error& error) {
        const auto* failure = dynamic_cast<const cuda::CudaError*>(&error);
        if (failure != nullptr && failure->gap != Gap::Unreadable) throw;
        report_later(c10::str("the fused kernel cannot run on ", name.text(),
                              ", so statistics come from torch's own ops, which is much slower"),
                     first_line(error.what()));
      }
    }
    watch_ring(torch_ops_.emplace(device).ring());
  }

  std::mutex choosing_;
  std::optional<cuda::KernelReader> kernel_;
  std::optional<TorchOpReader> torch_ops_;
  bool copies_ = false;
};

}  // namespace

QueuedRead read_on_device(std::span<TensorRequest> requests, Symbol device_name,
                          const Needs& needs) {
  DeviceReader& reader = DeviceReader::of(device_name);
  Gap gap = Gap::NoMemory;
  try {
    if (reader.short_of_memory_in != process::generation) {
      const DeviceAccess access(requests.front().tensor.device());
      gap = access.obstacle();
      if (gap == Gap::None) return reader.read(requests, device_name, access, needs);
    }
  } catch (const std::exception& error) {
    gap = gap_after(error);
    report_gap(device_name, gap, error.what());
    if (gap == Gap::NoMemory) reader.short_of_memory_in = process::generation.load();
    if (gap == Gap::DeviceError) note_device_error();
  }
  for (TensorRequest& request : requests) request.gap = gap;
  return {};
}

}  // namespace simple_trace::capture
