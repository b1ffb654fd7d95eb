// A PrivateUse1 backend in its first weeks. It has an allocator, a copy, three views and one
// kernel, which is wrong. All other ops fall back to the CPU, and it has no events and no pinned
// memory.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace {

constexpr auto kYoung = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kYoungKeys(c10::DispatchKey::PrivateUse1);

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = std::malloc(bytes + 1);
    return {memory, memory, std::free, c10::Device(kYoung, 0)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
} allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
};

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/ = {},
                 std::optional<at::Device> /*device*/ = {}, std::optional<bool> /*pin*/ = {},
                 std::optional<at::MemoryFormat> format = {}) {
  return at::detail::empty_generic(size, &allocator, kYoungKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> /*pin*/) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kYoungKeys,
                                           c10::dtype_or_default(dtype));
}

// This device's memory is really the host's.
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  const auto on_host = [](const at::Tensor& x) {
    return x.is_cpu() ? x : at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.scalar_type());
  };
  on_host(to).copy_(on_host(from));
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (from.sizes() != to.sizes()) {
    to.unsafeGetTensorImpl()->set_storage_keep_dtype(
        empty(from.sizes(), to.scalar_type()).storage());
    to.unsafeGetTensorImpl()->set_sizes_contiguous(from.sizes());
  }
  return copy_from(from, to, false);
}

// A rational approximation, which is not good enough.
at::Tensor approximate_tanh(const at::Tensor& input) {
  const at::Tensor dense = input.contiguous();
  at::Tensor output = empty(dense.sizes(), at::kFloat);
  const auto* first = dense.const_data_ptr<float>();
  std::transform(first, first + dense.numel(), output.mutable_data_ptr<float>(), [](float x) {
    return std::clamp(x * (27 + x * x) / (27 + 9 * x * x), -1.0F, 1.0F);
  });
  return output;
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, c10::impl::NoOpDeviceGuardImpl<kYoung>);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kYoung, &allocator);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("tanh", approximate_tanh);
}
