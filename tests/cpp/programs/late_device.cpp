// A PrivateUse1 backend whose work completes late. As on a real accelerator, the host cannot read
// its memory, and a non-blocking copy arrives only once the stream has been waited for.

#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <deque>
#include <mutex>

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
// No address with this bit is mapped, so touching device memory from the host crashes.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 54;

struct Queue {
  std::recursive_mutex mutex;
  std::deque<std::function<void()>> work;
  uint64_t queued = 0;
  int64_t waits = 0;
  int64_t kernels = 0;
  bool capturing = false;
  bool has_float64 = true;

  [[nodiscard]] uint64_t finished() const { return queued - work.size(); }
  void push(std::function<void()> job) {
    const std::lock_guard lock(mutex);
    work.push_back(std::move(job));
    ++queued;
  }
  void run_until(uint64_t count) {
    const std::lock_guard lock(mutex);
    while (finished() < count) {
      const auto job = std::move(work.front());
      work.pop_front();
      job();
    }
  }
  void wait(uint64_t count) {
    TORCH_CHECK(!capturing, "waited for a stream during capture");
    ++waits;
    run_until(count);
  }
};
Queue& queue = *new Queue;

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = std::malloc(bytes + 1);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory) | kDeviceBit), memory,
            std::free, c10::Device(kType, 0)};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "not supported");
  }
} allocator;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  [[nodiscard]] c10::Device getDevice() const override { return {kType, 0}; }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device /*device*/) const override {
    return getDevice();
  }
  [[nodiscard]] c10::Stream getStream(c10::Device /*device*/) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, getDevice());
  }
  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new uint64_t;
    *static_cast<uint64_t*>(*event) = queue.queued;
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<uint64_t*>(event);
  }
  bool queryEvent(void* event) const override {
    return queue.finished() >= *static_cast<uint64_t*>(event);
  }
  void synchronizeEvent(void* event) const override { queue.wait(*static_cast<uint64_t*>(event)); }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { queue.wait(queue.queued); }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { queue.wait(queue.queued); }
  // NOLINTNEXTLINE(modernize-use-override): older torch versions have no such method
  [[nodiscard]] bool isStreamCapturing(const c10::Stream& /*stream*/) const {
    return queue.capturing;
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetCPUAllocator();
  }
};

// The device's own view of a tensor.
at::Tensor inside(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
  auto* memory = static_cast<char*>(tensor.storage().data_ptr().get_context());
  at::Tensor view = at::from_blob(memory + tensor.storage_offset() * tensor.element_size(),
                                  tensor.sizes(), tensor.strides(), tensor.scalar_type());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// What a device does inside a kernel is no op of the host's.
struct InsideDevice {
  at::DisableRecordFunctionGuard unobserved;
  c10::impl::ForceDispatchKeyGuard plain{c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                         c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/ = {},
                         std::optional<at::Device> /*device*/ = {},
                         std::optional<bool> /*pin*/ = {}) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pin*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const InsideDevice device;
  if (!to.is_cpu()) {
    inside(to).copy_(inside(from));
    return to;
  }
  to.fill_(77);
  queue.push([to, values = inside(from).clone()] {
    const InsideDevice later;
    to.copy_(values);
  });
  if (!non_blocking) queue.wait(queue.queued);
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) {
    const at::Tensor fresh = empty(from.sizes(), to.scalar_type(), {}, {}, {}, {});
    to.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    to.unsafeGetTensorImpl()->set_sizes_contiguous(from.sizes());
  }
  return copy_from(from, to, false);
}

// Runs the CPU's kernel on the device's own memory.
void run_on_device(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const InsideDevice device;
  ++queue.kernels;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  const auto& declared = op.schema().arguments();
  for (size_t i = 0; i < declared.size(); ++i) {
    c10::IValue& value = torch::jit::peek(*stack, i, declared.size());
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    if (value.isTensorList()) {
      std::vector<at::Tensor> tensors = value.toTensorVector();
      for (at::Tensor& tensor : tensors) tensor = inside(tensor);
      value = tensors;
    } else if (value.isTensor()) {
      const at::Tensor tensor = value.toTensor();
      // Intel's Arc throws an exception that is not torch's.
      if (!queue.has_float64 && tensor.defined() && !tensor.is_cpu() &&
          tensor.scalar_type() == at::kDouble)
        throw std::runtime_error("Required aspect fp64 is not supported on the device");
      const bool writes =
          declared[i].alias_info() != nullptr && declared[i].alias_info()->isWrite();
      value = writes ? inside(tensor).clone() : inside(tensor);
      if (writes) written.emplace_back(value.toTensor(), tensor);
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (const auto& [values, target] : written) copy_from_and_resize(values, target);
  const size_t returns = op.schema().returns().size();
  for (size_t i = 0; i < returns; ++i) {
    c10::IValue& value = torch::jit::peek(*stack, i, returns);
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor result = value.toTensor();
    value =
        i < written.size()
            ? written[i].second
            : copy_from(result, empty(result.sizes(), result.scalar_type(), {}, {}, {}, {}), false);
  }
}

at::Scalar item(const at::Tensor& tensor) {
  const InsideDevice device;
  queue.wait(queue.queued);
  return inside(tensor).item();
}

void fall_back_to_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kType, &allocator);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_device>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias",
               [](const at::Tensor& x, c10::IntArrayRef size, c10::IntArrayRef stride) {
                 return at::native::as_strided_tensorimpl(x, size, stride, std::nullopt);
               });
  for (const char* composite : {"abs", "max", "min", "arange.start", "arange"}) {
    library.impl(composite, torch::CppFunction::makeFromBoxedFunction<&run_on_device>());
  }
  library.impl("trace", torch::CppFunction::makeFromBoxedFunction<&fall_back_to_cpu>());
}

TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY(late, library) {
  library.def("fail_later(Tensor x) -> ()", [](const at::Tensor& /*x*/) {
    queue.push([] { TORCH_CHECK(false, "device-side assert triggered"); });
  });
}

// For ctypes, so that asking is no op.
extern "C" {
int64_t late_waits() {
  return queue.waits;
}
int64_t late_kernels() {
  return queue.kernels;
}
void late_set_has_float64(bool has) {
  queue.has_float64 = has;
}
void late_set_capturing(bool capturing) {
  queue.capturing = capturing;
}
}
