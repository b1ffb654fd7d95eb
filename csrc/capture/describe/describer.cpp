#include "capture/describe/describer.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/core/class_type.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/leaked_singleton.h"
#include "base/text.h"
#include "capture/describe/tensor_memory.h"
#include "session/hooks.h"

namespace simple_trace::capture {
namespace {

using Kind = Value::Kind;

constexpr size_t kMaxStringLength = 200;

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

void describe_plain(const c10::TensorImpl& impl, TensorInfo& out) {
  const c10::Storage& storage = impl.unsafe_storage();
  // Quicker than assign(), which calls memmove for these few numbers.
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

void mark_written(Values& values, size_t start) {
  for (Value& value : std::span(values.begin() + start, values.end()))
    value.tensor.written = value.kind == Kind::Tensor;
}

void add_word(Values& out, Symbol name, std::string_view word) {
  out.add(Kind::Word, name).text = word;
}

// The schema's dtypes, layouts and memory formats arrive as integers.
void add_integer(Values& out, const c10::IValue& value, const Schema::Argument* declared) {
  const Symbol name = declared != nullptr ? declared->name : Symbol();
  const int64_t number = value.toInt();
  const auto is = [&](c10::TypeKind type, auto end) {
    return declared != nullptr && declared->type == type && number >= 0 &&
           number < static_cast<int64_t>(end);
  };
  if (is(c10::TypeKind::ScalarTypeType, c10::ScalarType::Undefined)) {
    add_word(out, name, dtype_name(value.toScalarType()).text());
  } else if (is(c10::TypeKind::LayoutType, c10::Layout::NumOptions)) {
    add_word(out, name, layout_name(value.toLayout()).text());
  } else if (is(c10::TypeKind::MemoryFormatType, c10::MemoryFormat::NumOptions)) {
    constexpr std::string_view kFormats[] = {"contiguous_format", "preserve_format",
                                             "channels_last", "channels_last_3d"};
    add_word(out, name, number < std::ssize(kFormats) ? kFormats[number] : "memory_format");
  } else {
    out.add(Kind::Int, name).integer = number;
  }
}

std::string word_for(const c10::IValue& value) {
  if (value.isDevice()) return value.toDevice().str();
  if (value.isComplexDouble()) return c10::str(value);
  if (value.isObject()) {
    const auto& name = value.toObjectRef().type()->name();
    if (name) return name->name();
  }
  return value.tagKind();
}

}  // namespace

Symbol dtype_name(c10::ScalarType dtype) {
  constexpr auto kCount = static_cast<size_t>(c10::ScalarType::Undefined);
  const auto& names = leaked_singleton([] {
    std::array<Symbol, kCount + 1> all;
    for (size_t i = 0; i < kCount; ++i) {
      all[i] = Symbol(c10::getDtypeNames(static_cast<c10::ScalarType>(i)).first);
    }
    all[kCount] = Symbol("unknown");
    return all;
  });
  return names[std::min(static_cast<size_t>(dtype), kCount)];
}

Symbol layout_name(c10::Layout layout) {
  const auto& names = leaked_singleton([] {
    return std::array{Symbol("strided"),    Symbol("sparse_coo"), Symbol("sparse_csr"),
                      Symbol("mkldnn"),     Symbol("sparse_csc"), Symbol("sparse_bsr"),
                      Symbol("sparse_bsc"), Symbol("jagged"),     Symbol("unknown")};
  });
  static_assert(static_cast<int>(c10::Layout::Mkldnn) == 3 &&
                static_cast<int>(c10::Layout::Jagged) == 7);
  return names[std::min(static_cast<size_t>(layout), names.size() - 1)];
}

c10::Device own_device(const at::Tensor& tensor) {
  return OwnDevice::of(*tensor.unsafeGetTensorImpl());
}

// Tensor::is_leaf() would bring a view's history up to date, which makes an autograd node.
AutogradFlags autograd_flags(const at::TensorBase& tensor) {
  const auto* meta =
      static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  if (meta == nullptr) return {false, false};
  if (meta->grad_fn_) return {false, true};
  return {meta->requires_grad_, meta->requires_grad_ || meta->requires_grad()};
}

[[gnu::flatten]] void TensorDescriber::describe(const at::Tensor& tensor, TensorInfo& out) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const auto dtype = impl.dtype();
  if (dtype != last_dtype_) note_dtype(dtype);
  out.dtype = last_dtype_name_;
  if (const c10::Device device = own_device(tensor); device != last_device_) note_device(device);
  out.device = last_device_name_;
  const AutogradFlags autograd = autograd_flags(tensor);
  out.trainable = autograd.is_trainable;
  out.in_graph = autograd.is_in_graph;
  if (is_plain(tensor) && impl.unsafe_storage()) [[likely]]
    return describe_plain(impl, out);
  describe_unusual(tensor, out);
}

[[gnu::noinline]] void TensorDescriber::note_dtype(caffe2::TypeMeta dtype) {
  last_dtype_ = dtype;
  last_dtype_name_ =
      dtype_name(dtype.isScalarType() ? dtype.toScalarType() : c10::ScalarType::Undefined);
}

[[gnu::noinline]] void TensorDescriber::note_device(c10::Device device) {
  last_device_ = device;
  last_device_name_ = symbols_.of(device.str());
}

[[gnu::noinline]] void TensorDescriber::describe_unusual(const at::Tensor& tensor,
                                                         TensorInfo& out) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::DispatchKeySet keys = impl.key_set();
  out.form = form_of(tensor);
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
    const PythonHooks* hooks = python_hooks;
    const void* object = impl.pyobj_slot()->load_pyobj();
    return symbols_.of_class(hooks != nullptr && object != nullptr ? hooks->class_name(object)
                                                                   : "subclass");
  }
  for (const auto& [key, form] : kForms) {
    if (impl.key_set().has(key)) return symbols_.of(form);
  }
  return impl.layout() == c10::kStrided ? Symbol() : layout_name(impl.layout());
}

const std::vector<DescribedTensor>& Describer::add_arguments(RunningCall& running,
                                                             c10::ArrayRef<c10::IValue> arguments) {
  tensors_.clear();
  Values& out = running.call.arguments;
  // With statistics, even a filtered-out op is described, to track which tensors hold values.
  if (!running.wanted && !running.sink->session().needs.details.stats.any()) return tensors_;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Schema::Argument& declared = running.serving.schema->arguments[i];
    const size_t start = out.size();
    add_item(out, arguments[i], &declared);
    if (declared.written) mark_written(out, start);
  }
  return tensors_;
}

const std::vector<DescribedTensor>& Describer::add_results(RunningCall& running,
                                                           c10::ArrayRef<c10::IValue> returned) {
  tensors_.clear();
  Values& out = running.call.results;
  for (const c10::IValue& value : returned) add_item(out, value, nullptr);
  const size_t returned_tensors = tensors_.size();
  for (const auto& [position, value] : running.written) {
    bool is_new = false;
    for_each_tensor(*value, [&](const at::Tensor& tensor) {
      const auto returned_too = std::span(tensors_).first(returned_tensors);
      const auto same = std::ranges::find_if(
          returned_too, [&](const auto& seen) { return seen.tensor->is_same(tensor); });
      if (same != returned_too.end()) out[same->position].tensor.written = true;
      is_new |= same == returned_too.end();
    });
    const size_t start = out.size();
    if (is_new) add_item(out, *value, &running.serving.schema->arguments[position]);
    mark_written(out, start);
  }
  return tensors_;
}

void Describer::add_item(Values& out, const c10::IValue& value, const Schema::Argument* declared) {
  const Symbol name = declared != nullptr ? declared->name : Symbol();
  if (value.isTensor()) {
    add_tensor(out, value.toTensor(), declared);
  } else if (value.isInt()) {
    add_integer(out, value, declared);
  } else if (value.isNone()) {
    out.add(Kind::None, name);
  } else if (value.isBool()) {
    out.add(Kind::Bool, name).integer = value.toBool() ? 1 : 0;
  } else if (value.isDouble()) {
    out.add(Kind::Float, name).real = value.toDouble();
  } else if (value.isList()) {
    const size_t list = out.size();
    out.add(Kind::List, name);
    add_items(out, value.toListRef());
    out[list].integer = static_cast<int64_t>(out.size() - list - 1);
  } else if (value.isString()) {
    const std::string_view text = value.toStringRef();
    std::string& shown = out.add(Kind::String, name).text = prefix(text, kMaxStringLength);
    if (shown.size() < text.size()) shown += "...";
  } else {
    add_word(out, name, word_for(value));
  }
}

void Describer::add_items(Values& out, c10::ArrayRef<c10::IValue> items) {
  size_t plain_items = 0;
  for (const c10::IValue& item : items) {
    if (item.isList()) {
      add_items(out, item.toListRef());
    } else if (item.isTensor() || ++plain_items <= kMaxPlainItems) {
      add_item(out, item, nullptr);
    }
  }
  if (plain_items > kMaxPlainItems) add_word(out, {}, "...");
}

void Describer::add_tensor(Values& out, const at::Tensor& tensor,
                           const Schema::Argument* declared) {
  const c10::IValue number = wrapped_number(tensor);
  if (!tensor.defined() || (!number.isNone() && !number.isComplexDouble()))
    return add_item(out, number, declared);
  const Symbol name = declared != nullptr ? declared->name : Symbol();
  tensors_.push_back({&tensor, out.size()});
  tensor_describer_.describe(tensor, out.add(Kind::Tensor, name).tensor);
}

}  // namespace simple_trace::capture
