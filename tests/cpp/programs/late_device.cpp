// A PrivateUse1 backend with streams, events and graphs, whose work completes late. As on a real
// accelerator, the host cannot read its memory, and a non-blocking copy arrives only once its
// stream has been waited for.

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

#include <atomic>
#include <deque>
#include <mutex>

#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#endif

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
// No address with this bit is mapped, so touching device memory from the host crashes.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 54;

// The work of one stream. Kernels compute at once, so this holds only what the host can notice.
class Queue {
 public:
  void push(std::function<void()> job) {
    const std::lock_guard lock(mutex_);
    work_.push_back(std::move(job));
    ++queued;
  }
  void run_until(uint64_t count) {
    const std::lock_guard running(running_);
    while (finished < count) {
      std::unique_lock lock(mutex_);
      const auto job = std::move(work_.front());
      work_.pop_front();
      lock.unlock();
      ++finished;
      job();
    }
  }

  std::atomic<uint64_t> queued = 0;
  std::atomic<uint64_t> finished = 0;

 private:
  std::mutex mutex_;
  std::recursive_mutex running_;
  std::deque<std::function<void()>> work_;
};

using Recording = std::vector<std::function<void()>>;

struct Device {
  std::array<Queue, 8> streams;
  std::atomic<int64_t> newest_stream = 0;
  std::atomic<int64_t> waits = 0;
  std::atomic<int64_t> kernels = 0;
  std::atomic<int64_t> copies = 0;
  std::atomic<bool> signalled = false;
  Recording* capture = nullptr;
  bool tells_of_captures = true;
  bool has_float64 = true;

  void wait(Queue& queue, uint64_t count) {
    TORCH_CHECK(capture == nullptr, "waited for a stream during capture");
    ++waits;
    queue.run_until(count);
  }
  void wait(Queue& queue) { wait(queue, queue.queued); }
};
Device& late = *new Device;
thread_local c10::StreamId current_stream = 0;

Queue& current_queue() {
  return late.streams[current_stream];
}

struct Event {
  Queue* queue;
  uint64_t count;
};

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
  [[nodiscard]] c10::Stream stream_with(c10::StreamId id) const {
    return c10::Stream(c10::Stream::UNSAFE, getDevice(), id);
  }
  [[nodiscard]] c10::Stream getStream(c10::Device /*device*/) const noexcept override {
    return stream_with(current_stream);
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return stream_with(++late.newest_stream % std::ssize(late.streams));
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream_with(std::exchange(current_stream, stream.id()));
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Event;
    Queue& queue = late.streams[stream.id()];
    *static_cast<Event*>(*event) = {&queue, queue.queued};
  }
  void block(void* event, const c10::Stream& stream) const override {
    late.streams[stream.id()].push(
        [before = *static_cast<Event*>(event)] { before.queue->run_until(before.count); });
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  bool queryEvent(void* event) const override {
    const auto [queue, count] = *static_cast<Event*>(event);
    return queue->finished >= count;
  }
  void synchronizeEvent(void* event) const override {
    const auto [queue, count] = *static_cast<Event*>(event);
    late.wait(*queue, count);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    late.wait(late.streams[stream.id()]);
  }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override {
    for (Queue& queue : late.streams) late.wait(queue);
  }
  // NOLINTNEXTLINE(modernize-use-override): older torch versions have no such method
  [[nodiscard]] bool isStreamCapturing(const c10::Stream& /*stream*/) const {
    return late.capture != nullptr && late.tells_of_captures;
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
  TORCH_CHECK(late.capture == nullptr, "copied to the host during capture");
  current_queue().push([to, values = inside(from).clone()] {
    const InsideDevice later;
    to.copy_(values);
  });
  if (!non_blocking) late.wait(current_queue());
  return to;
}

at::Tensor submit_copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  ++late.copies;
  return copy_from(from, to, non_blocking);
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
void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const InsideDevice device;
  ++late.kernels;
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
      if (!late.has_float64 && tensor.defined() && !tensor.is_cpu() &&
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

// A capture keeps each op with its tensors, and a replay writes to the same results again.
void run_on_device(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (late.capture == nullptr) return run_kernel(op, stack);
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
  run_kernel(op, stack);
  const auto results = torch::jit::last(*stack, op.schema().returns().size()).vec();
  late.capture->emplace_back([=] {
    torch::jit::Stack again = arguments;
    run_kernel(op, &again);
    for (size_t i = 0; i < results.size(); ++i)
      copy_from(again[i].toTensor(), results[i].toTensor(), false);
  });
}

#ifdef REGISTER_GRAPH_IMPL
struct Graph final : at::GraphImplInterface {
  explicit Graph(const at::GraphImplArgs& /*arguments*/) {}
  void capture_begin(c10::MempoolId_t /*pool*/, at::GraphCaptureMode /*mode*/) override {
    late.capture = &recording;
  }
  void capture_end() override { late.capture = nullptr; }
  void instantiate() override {}
  void replay() override {
    for (const auto& kernel : recording) kernel();
  }
  void reset() override { recording.clear(); }
  [[nodiscard]] c10::MempoolId_t pool() const override { return {}; }
  void enable_debug_mode() override {}
  void debug_dump(const std::string& /*path*/) override {}

  Recording recording;
};
// The key is the backend's name, which programs/late_device.py gives it.
const at::RegistererGraphImplRegistry kGraphs(
    "LATE", at::GraphImplRegistry(), at::RegistererGraphImplRegistry::DefaultCreator<Graph>);
#endif

at::Scalar item(const at::Tensor& tensor) {
  const InsideDevice device;
  late.wait(current_queue());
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
  library.impl("_copy_from", submit_copy);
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
    current_queue().push([] { TORCH_CHECK(false, "device-side assert triggered"); });
  });
}

// For ctypes, so that asking is no op.
extern "C" {
int64_t late_waits() {
  return late.waits;
}
int64_t late_kernels() {
  return late.kernels;
}
int64_t late_submissions() {
  return late.kernels + late.copies;
}
void late_set_has_float64(bool has) {
  late.has_float64 = has;
}
void late_set_tells_of_captures(bool tells) {
  late.tells_of_captures = tells;
}
// The current stream goes no further until late_signal() is called.
void late_await_signal() {
  late.signalled = false;
  current_queue().push([] { late.signalled.wait(false); });
}
void late_signal() {
  late.signalled = true;
  late.signalled.notify_all();
}
void late_set_capturing(bool capturing) {
  static Recording unused;
  late.capture = capturing ? &unused : nullptr;
}
}
