#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "stats/passes.h"

// Decides whether a tensor's memory may be read, and how its bytes are to be interpreted.
namespace simple_trace::capture {

// Dense, with real sizes, and no wrapper or subclass around it.
[[gnu::always_inline]] inline bool is_plain(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  // A list of what is allowed, so that a key added to torch later is left alone.
  constexpr c10::DispatchKeySet kAllowed =
      c10::DispatchKeySet({Dense, ADInplaceOrView, AutogradFunctionality, AutogradOther, Conjugate,
                           Negative, AutocastCPU, AutocastCUDA, AutocastXPU, AutocastMPS,
                           AutocastMTIA, AutocastHPU, AutocastPrivateUse1}) |
      c10::DispatchKeySet(c10::DispatchKeySet::RAW, c10::full_backend_mask);
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return kAllowed.isSupersetOf(impl.key_set()) && impl.key_set().has(Dense) &&
         !impl.has_symbolic_sizes_strides() && impl.dtype().isScalarType();
}

// Whether every element of a plain tensor lies inside its storage, which may have been freed or
// shrunk, and whether there are few enough of them to visit.
bool is_readable(const at::Tensor& tensor);

// The tensor itself, unless it is a DTensor. For one of those it takes the interpreter lock.
at::Tensor local_part(const at::Tensor& tensor);
// See TensorInfo::placements. It takes that lock too.
Symbol placements_of(const at::Tensor& tensor);

inline bool has_16_bits(const at::Tensor& tensor) {
  return tensor.dtype() == at::kHalf || tensor.dtype() == at::kBFloat16;
}

// In `x + 2` the 2 arrives as a tensor. For any other tensor this gives None.
inline c10::IValue wrapped_number(const at::Tensor& tensor) {
  if (!tensor.unsafeGetTensorImpl()->is_wrapped_number() || !is_plain(tensor) || !tensor.is_cpu())
    return {};
  switch (tensor.scalar_type()) {
    case at::kDouble: return *tensor.const_data_ptr<double>();
    case at::kLong: return *tensor.const_data_ptr<int64_t>();
    case at::kBool: return *tensor.const_data_ptr<bool>();
    case at::kComplexDouble: return *tensor.const_data_ptr<c10::complex<double>>();
    default: return {};
  }
}

// Null if there is none. Tensor::grad() would warn about a tensor that is no leaf.
inline const at::Tensor* gradient_of(const at::Tensor& tensor) {
  const auto* meta = tensor.unsafeGetTensorImpl()->autograd_meta();
  return meta != nullptr && meta->grad().defined() ? &meta->grad() : nullptr;
}

struct NumberFormat {
  stats::Scalar scalar;
  bool complex = false;
  bool opaque = false;  // packed or raw bits, which have a hash but no summary
};
NumberFormat number_format(c10::ScalarType dtype);

// Memory that torch allocated exists for as long as its storage does. Any other may be unmapped.
bool is_torchs_memory(const c10::Storage& storage);
inline bool is_torchs_memory(const at::Tensor& tensor) {
  return is_torchs_memory(tensor.unsafeGetTensorImpl()->unsafe_storage());
}

// The view is valid for as long as the tensor is.
stats::StridedView strided_view(const at::Tensor& tensor);

}  // namespace simple_trace::capture
