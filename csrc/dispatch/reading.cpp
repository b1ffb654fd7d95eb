#include "dispatch/reading.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include "dispatch/accelerator.h"
#include "dispatch/own_ops.h"
#include "dispatch/plain_tensor.h"
#include "dispatch/torch_threads.h"
#include "values/hash.h"
#include "values/measure.h"

namespace simple_trace::dispatch {
namespace {

bool is_wrapper(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  return tensor.key_set().has_any(
      c10::DispatchKeySet({Python, Functionalize, FuncTorchGradWrapper, FuncTorchBatched,
                           BatchedNestedTensor, Batched, ZeroTensor, Fake}));
}

// A plain tensor with the same values, or an undefined one.
at::Tensor plain_equivalent(const at::Tensor& tensor) {
  const OwnOps own_ops;
  try {
    if (tensor.is_mkldnn()) return tensor.to_dense();
    if (tensor.is_quantized() && tensor.is_cpu() && is_readable(tensor)) return tensor.dequantize();
    // Only then does the buffer hold each value once, and nothing else.
    if (tensor.is_nested() && tensor.is_contiguous()) {
      at::Tensor buffer = at::native::get_nested_tensor_impl(tensor)->get_buffer();
      if (buffer.numel() == tensor.numel()) return buffer;
    }
  } catch (const c10::Error&) {
    return {};  // torch has no conversion for some dtypes, nor for a tensor still being built
  }
  return {};
}

}  // namespace

std::optional<Reading::Part> Reading::read_plain(const at::Tensor& tensor, values::Wanted wanted) {
  if (!tensor.defined() || !is_plain(tensor) || !is_readable(tensor)) return std::nullopt;
  if (tensor.numel() == 0) return Part{};
  if (!tensor.is_cpu()) {
    if (!runs_eagerly(tensor.device()) || is_capturing(tensor.device())) return std::nullopt;
    return Part{{}, std::make_shared<DeviceTotals>(tensor, wanted)};
  }
  const NumberFormat format = number_format(tensor.scalar_type());
  const values::StridedView view{.data = tensor.const_data_ptr(),
                                 .scalar = format.scalar,
                                 .sizes = {tensor.sizes().data(), tensor.sizes().size()},
                                 .strides = {tensor.strides().data(), tensor.strides().size()},
                                 .complex = format.complex,
                                 .conjugated = tensor.is_conj(),
                                 .negated = tensor.is_neg()};
  return Part{values::measure(view, wanted, run_on_torch_threads), nullptr};
}

std::optional<Reading> Reading::start(const at::Tensor& tensor, values::Wanted wanted) {
  if (!is_plain(tensor)) {
    if (is_wrapper(tensor)) return std::nullopt;
    if (tensor.is_sparse() || tensor.key_set().has_any(c10::sparse_csr_ks)) {
      return start_sparse(tensor, wanted);
    }
    const at::Tensor plain = plain_equivalent(tensor);
    return plain.defined() && is_plain(plain) ? start(plain, wanted) : std::nullopt;
  }
  if (number_format(tensor.scalar_type()).opaque) wanted = {.hash = wanted.hash};
  auto part = wanted.any() ? read_plain(tensor, wanted) : std::nullopt;
  if (!part) return std::nullopt;
  Reading reading;
  reading.wanted_ = wanted;
  reading.values_ = std::move(*part);
  return reading;
}

std::optional<Reading> Reading::start_sparse(const at::Tensor& tensor, values::Wanted wanted) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  at::Tensor stored;
  std::vector<at::Tensor> indices;
  if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(impl)) {
    // Repeated positions add up, so the stored values would not be the tensor's.
    if (!coo->coalesced()) return std::nullopt;
    stored = coo->values();
    indices = {coo->indices()};
  } else if (const auto* compressed = dynamic_cast<const at::SparseCsrTensorImpl*>(impl)) {
    stored = compressed->values();
    indices = {compressed->compressed_indices(), compressed->plain_indices()};
  }
  wanted.sketch = false;  // the stored values are not at their logical positions
  auto reading = stored.defined() ? start(stored, wanted) : std::nullopt;
  if (!reading) return std::nullopt;
  reading->implicit_zeros_ = (tensor.numel() - stored.numel()) * (stored.is_complex() ? 2 : 1);
  if (!wanted.hash) return reading;
  for (const at::Tensor& positions : indices) {
    auto part = read_plain(positions, {.hash = true});
    if (!part) return std::nullopt;
    reading->indices_.push_back(std::move(*part));
  }
  return reading;
}

bool Reading::ready() const {
  // They were queued in this order on one stream.
  const Part& last = indices_.empty() ? values_ : indices_.back();
  return !last.from_device || last.from_device->ready();
}

values::Figures Reading::wait() const {
  values::Totals totals = values_.wait();
  totals.add_zeros(implicit_zeros_);
  for (const Part& positions : indices_) {
    totals.hash = values::mix(totals.hash) + positions.wait().hash;
  }
  return totals.figures(wanted_);
}

}  // namespace simple_trace::dispatch
