#include "dispatch/describe_tensor.h"

#include <ATen/NestedTensorImpl.h>
#include <torch/csrc/autograd/variable.h>

#include <array>

#include "dispatch/plain_tensor.h"
#include "trace/host.h"

namespace simple_trace::dispatch {
namespace {

// Reaches a protected member of TensorImpl.
struct OwnDevice : c10::TensorImpl {
  static c10::Device of(const c10::TensorImpl& impl) {
    return (impl.*&OwnDevice::device_default)();
  }
};

void copy_sizes(c10::SymIntArrayRef sizes, std::vector<int64_t>& out) {
  out.clear();
  for (const c10::SymInt& size : sizes) {
    out.push_back(size.is_heap_allocated() ? kUnknownSize : size.as_int_unchecked());
  }
}

void copy_nested_sizes(const at::Tensor& tensor, std::vector<int64_t>& out) {
  const auto* nested = at::native::get_nested_tensor_impl(tensor);
  const at::Tensor& rows = nested->get_nested_sizes();
  out.clear();
  if (rows.dim() != 2) return out.push_back(0);
  for (int64_t d = 0; d <= rows.size(1); ++d) {
    out.push_back(nested->opt_size(d).value_or(kUnknownSize));
  }
}

bool is_row_major(const TensorInfo& info) {
  int64_t expected = 1;
  bool matches = true;
  for (size_t d = info.shape.size(); d-- > 0;) {
    if (info.shape[d] <= 0) return true;  // empty or unknown, so its strides tell nothing
    matches = matches && (info.shape[d] == 1 || info.strides[d] == expected);
    expected *= info.shape[d];
  }
  return matches;
}

// Tensor::is_leaf() would bring a view's history up to date, which makes an autograd node.
bool is_trainable(const c10::TensorImpl& impl) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(impl.autograd_meta());
  return meta != nullptr && meta->requires_grad_ && !meta->grad_fn_;
}

void describe_plain(const c10::TensorImpl& impl, TensorInfo& out) {
  const c10::Storage& storage = impl.unsafe_storage();
  out.form = {};
  // Quicker than assign(), which calls memmove for these few numbers.
  out.shape.clear();
  for (const int64_t size : impl.sizes()) out.shape.push_back(size);
  const bool contiguous = impl.is_contiguous();
  for (const int64_t stride : contiguous ? c10::IntArrayRef() : impl.strides())
    out.strides.push_back(stride);
  out.storage = storage_number(storage.unsafeGetStorageImpl());
  out.offset = impl.storage_offset();
  out.fills_storage = impl.numel() * impl.itemsize() >= storage.nbytes() &&
                      (contiguous || impl.is_non_overlapping_and_dense());
}

bool is_strided_nested(c10::DispatchKeySet keys) {
  return keys.has(c10::DispatchKey::NestedTensor) && !keys.has(c10::DispatchKey::Python);
}

}  // namespace

Symbol dtype_name(c10::ScalarType dtype) {
  constexpr auto kCount = static_cast<size_t>(c10::ScalarType::Undefined);
  static const auto names = [] {
    std::array<Symbol, kCount + 1> all;
    for (size_t i = 0; i < kCount; ++i) {
      all[i] = Symbol(c10::getDtypeNames(static_cast<c10::ScalarType>(i)).first);
    }
    all[kCount] = Symbol("unknown");
    return all;
  }();
  return names[std::min(static_cast<size_t>(dtype), kCount)];
}

Symbol layout_name(c10::Layout layout) {
  static const std::array names{Symbol("strided"),    Symbol("sparse_coo"), Symbol("sparse_csr"),
                                Symbol("mkldnn"),     Symbol("sparse_csc"), Symbol("sparse_bsr"),
                                Symbol("sparse_bsc"), Symbol("jagged"),     Symbol("unknown")};
  static_assert(static_cast<int>(c10::Layout::Mkldnn) == 3 &&
                static_cast<int>(c10::Layout::Jagged) == 7);
  return names[std::min(static_cast<size_t>(layout), names.size() - 1)];
}

c10::Device own_device(const at::Tensor& tensor) {
  return OwnDevice::of(*tensor.unsafeGetTensorImpl());
}

void TensorDescriber::describe(const at::Tensor& tensor, TensorInfo& out) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::DispatchKeySet keys = impl.key_set();
  const auto dtype = impl.dtype();
  out.dtype = dtype_name(dtype.isScalarType() ? dtype.toScalarType() : c10::ScalarType::Undefined);
  if (const c10::Device device = own_device(tensor); device != last_device_) {
    last_device_ = device;
    last_device_name_ = symbols_.of(device.str());
  }
  out.device = last_device_name_;
  out.figures.clear();
  out.strides.clear();
  out.late = nullptr;
  out.trainable = is_trainable(impl);
  out.written = false;
  out.is_new = false;
  if (is_plain(tensor) && impl.unsafe_storage()) [[likely]]
    return describe_plain(impl, out);

  out.form = form_of(tensor);
  out.storage = 0;
  out.offset = 0;
  out.fills_storage = false;
  if (is_strided_nested(keys) &&
      dynamic_cast<const at::native::NestedTensorImpl*>(&impl) != nullptr) {
    return copy_nested_sizes(tensor, out.shape);
  }
  copy_sizes(impl.sym_sizes_default(), out.shape);
  if (keys.has_any(c10::sparse_ks) || keys.has_any(c10::sparse_csr_ks) ||
      keys.has_any(c10::mkldnn_ks)) {
    return;
  }
  copy_sizes(impl.sym_strides_default(), out.strides);
  if (out.strides.size() != out.shape.size() || is_row_major(out)) out.strides.clear();
}

Symbol TensorDescriber::form_of(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  constexpr std::pair<c10::DispatchKey, std::string_view> kForms[] = {
      {FuncTorchGradWrapper, "grad_wrapper"},
      {FuncTorchBatched, "batched"},
      {BatchedNestedTensor, "batched"},
      {Batched, "batched"},
      {Functionalize, "functional"},
      {ZeroTensor, "zero"},
      {NestedTensor, "nested"},
      {Quantized, "quantized"}};
  if (impl.key_set().has(Python)) {
    const Host* hooks = host;
    const void* object = impl.pyobj_slot()->load_pyobj();
    return symbols_.of_class(hooks != nullptr && object != nullptr ? hooks->class_name(object)
                                                                   : "subclass");
  }
  for (const auto& [key, form] : kForms) {
    if (impl.key_set().has(key)) return symbols_.of(form);
  }
  return impl.layout() == c10::kStrided ? Symbol() : layout_name(impl.layout());
}

}  // namespace simple_trace::dispatch
