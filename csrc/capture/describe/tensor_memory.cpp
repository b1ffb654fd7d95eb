#include "capture/describe/tensor_memory.h"

#include <c10/core/CPUAllocator.h>

#include <array>
#include <map>

#include "base/leaked_singleton.h"
#include "capture/describe/describer.h"
#include "session/hooks.h"

namespace simple_trace::capture {
namespace {

using stats::Scalar;

// An expanded tensor can have far more elements than any memory holds.
constexpr int64_t kMaxRepeatedElements = int64_t{1} << 32;

// By name, since the set of dtypes grows with torch.
NumberFormat find_format(c10::ScalarType dtype) {
  const std::map<std::string_view, NumberFormat> known = {
      {"bool", {Scalar::Bool}},
      {"uint8", {Scalar::UInt8}},
      {"int8", {Scalar::Int8}},
      {"uint16", {Scalar::UInt16}},
      {"int16", {Scalar::Int16}},
      {"uint32", {Scalar::UInt32}},
      {"int32", {Scalar::Int32}},
      {"uint64", {Scalar::UInt64}},
      {"int64", {Scalar::Int64}},
      {"float8_e4m3fn", {Scalar::Float8E4M3Fn}},
      {"float8_e4m3fnuz", {Scalar::Float8E4M3Fnuz}},
      {"float8_e5m2", {Scalar::Float8E5M2}},
      {"float8_e5m2fnuz", {Scalar::Float8E5M2Fnuz}},
      {"float8_e5m3fnu", {Scalar::Float8E5M3Fnu}},
      {"float8_e8m0fnu", {Scalar::Float8E8M0Fnu}},
      {"float16", {Scalar::Float16}},
      {"bfloat16", {Scalar::BFloat16}},
      {"float32", {Scalar::Float32}},
      {"float64", {Scalar::Float64}},
      {"complex32", {Scalar::Float16, true}},
      {"bcomplex32", {Scalar::BFloat16, true}},
      {"complex64", {Scalar::Float32, true}},
      {"complex128", {Scalar::Float64, true}}};
  if (const auto found = known.find(dtype_name(dtype).text()); found != known.end()) {
    return found->second;
  }
  switch (c10::elementSize(dtype)) {
    case 1: return {.scalar = Scalar::UInt8, .opaque = true};
    case 2: return {.scalar = Scalar::UInt16, .opaque = true};
    case 4: return {.scalar = Scalar::UInt32, .opaque = true};
    default: return {.scalar = Scalar::UInt64, .opaque = true};
  }
}

const void* subclass_object_of(const at::Tensor& tensor) {
  return python_hooks != nullptr && tensor.key_set().has(c10::DispatchKey::Python)
             ? tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj()
             : nullptr;
}

}  // namespace

bool is_readable(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::Storage& storage = impl.unsafe_storage();
  if (!storage || storage.device_type() != impl.device_type() || impl.is_meta()) return false;
  if (impl.numel() == 0) return true;
  auto last = static_cast<uint64_t>(impl.storage_offset());
  for (int64_t d = 0; d < impl.dim(); ++d) {
    const int64_t stride = impl.strides()[d];
    uint64_t reach = 0;
    if (stride < 0 || __builtin_mul_overflow(impl.sizes()[d] - 1, stride, &reach) ||
        __builtin_add_overflow(last, reach, &last)) {
      return false;
    }
  }
  if (impl.numel() > kMaxRepeatedElements && static_cast<uint64_t>(impl.numel()) > last + 1) {
    return false;
  }
  try {
    return last < storage.nbytes() / impl.itemsize() && storage.data() != nullptr;
  } catch (const c10::Error&) {
    return false;  // a storage can forbid access, as CUDA graphs' overwritten outputs do
  }
}

at::Tensor local_part(const at::Tensor& tensor) {
  const void* object = subclass_object_of(tensor);
  void* local = object != nullptr ? python_hooks.load()->local_part_of(object) : nullptr;
  return local != nullptr ? local_part(tensor_at(local)) : tensor;
}

Symbol placements_of(const at::Tensor& tensor) {
  const void* object = subclass_object_of(tensor);
  return object != nullptr ? python_hooks.load()->placements_of(object) : Symbol();
}

NumberFormat number_format(c10::ScalarType dtype) {
  const auto& formats = leaked_singleton([] {
    std::array<NumberFormat, static_cast<size_t>(c10::ScalarType::Undefined)> all{};
    for (size_t i = 0; i < all.size(); ++i) all[i] = find_format(static_cast<c10::ScalarType>(i));
    return all;
  });
  return formats.at(static_cast<size_t>(dtype));
}

bool is_torchs_memory(const c10::Storage& storage) {
  const auto deleter =
      leaked_singleton([] { return c10::GetDefaultCPUAllocator()->raw_deleter(); });
  // The second may be that of an allocator which the program has set.
  const c10::DeleterFnPtr own = storage.data_ptr().get_deleter();
  return own == deleter || own == c10::GetCPUAllocator()->raw_deleter();
}

stats::StridedView strided_view(const at::Tensor& tensor) {
  const NumberFormat format = number_format(tensor.scalar_type());
  return {.data = tensor.const_data_ptr(),
          .scalar = format.scalar,
          .sizes = {tensor.sizes().data(), tensor.sizes().size()},
          .strides = {tensor.strides().data(), tensor.strides().size()},
          .complex = format.complex,
          .conjugated = tensor.is_conj(),
          .negated = tensor.is_neg(),
          .may_be_gone = !is_torchs_memory(tensor)};
}

}  // namespace simple_trace::capture
