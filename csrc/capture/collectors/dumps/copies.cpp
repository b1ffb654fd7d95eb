#include "capture/collectors/dumps/copies.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstring>
#include <stdexcept>

#include "base/fault_guard.h"
#include "capture/collectors/stats/accelerator.h"
#include "capture/collectors/stats/own_ops.h"
#include "capture/describe/tensor_memory.h"

namespace simple_trace::capture {
namespace {

void require_range(const c10::Storage& storage, ByteRange range) {
  if (range.end > storage.nbytes() || storage.data() == nullptr)
    throw std::runtime_error("the program has freed the memory");
}

void require_idle(const c10::Stream& stream) {
  try {
    if (!wait_for_stream(stream)) throw std::runtime_error("the device has not finished its work");
  } catch (const c10::Error&) {
    return;  // the backend has no streams, or else the copy will fail too
  }
}

// Calls `use` with the bytes as a tensor, if the device may be used.
template <class Use>
void with_device_bytes(const c10::Storage& storage, ByteRange range, const Use& use) {
  const DeviceAccess access(storage.device());
  if (access.obstacle() != stats::Gap::None)
    throw std::runtime_error("the device has failed, or cannot be used at this moment");
  require_range(storage, range);
  const OwnOps own_ops;
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(at::kByte, at::kStrided, storage.device()));
  const at::Tensor bytes = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), keys, caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(range.size())});
  bytes.unsafeGetTensorImpl()->set_storage_offset(static_cast<int64_t>(range.first));
  use(bytes);
}

}  // namespace

ByteRange ByteRange::of(const at::Tensor& tensor) {
  constexpr size_t kCacheLine = 64;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.numel() == 0) return {};
  return {impl.storage_offset() * impl.itemsize() / kCacheLine * kCacheLine,
          at::detail::computeStorageNbytes(impl.sizes(), impl.strides(), impl.itemsize(),
                                           impl.storage_offset())};
}

void copy_host_bytes(const c10::Storage& storage, ByteRange range, char* target) {
  if (range.size() == 0) return;
  require_range(storage, range);
  const auto copy = [&, source = static_cast<const char*>(storage.data())] {
    std::memcpy(target, source + range.first, range.size());
  };
  if (!try_reading(!is_torchs_memory(storage), copy))
    throw std::runtime_error("the memory no longer exists");
}

std::shared_ptr<const Copy> copy_bytes(const c10::Storage& storage, ByteRange range,
                                       CopyTo target) {
  auto copy = std::make_shared<Copy>(Copy{range.size()});
  if (range.size() == 0) return copy;
  const bool is_on_host = storage.device_type() == c10::kCPU;
  if (is_on_host || target == CopyTo::Host)
    copy->on_host = std::make_unique_for_overwrite<char[]>(range.size());
  if (is_on_host) {
    copy_host_bytes(storage, range, copy->on_host.get());
    return copy;
  }
  with_device_bytes(storage, range, [&](const at::Tensor& bytes) {
    if (copy->on_host) {
      require_idle(current_stream(storage.device()));
      at::from_blob(copy->on_host.get(), bytes.sizes(), at::kByte).copy_(bytes);
    } else {
      copy->on_device = at::empty(bytes.sizes(), bytes.options()).copy_(bytes).storage();
      copy->stream = current_stream(storage.device());
    }
  });
  return copy;
}

void with_bytes(const Copy& copy, const std::function<void(std::string_view)>& use) {
  if (!copy.stream) return use({copy.on_host.get(), copy.size});
  if (const DeviceAccess access(copy.stream->device());
      access.obstacle() == stats::Gap::None &&
      current_stream(copy.stream->device()) != copy.stream) {
    require_idle(*copy.stream);
  }
  with_bytes(*copy_bytes(copy.on_device, {0, copy.size}, CopyTo::Host), use);
}

}  // namespace simple_trace::capture
