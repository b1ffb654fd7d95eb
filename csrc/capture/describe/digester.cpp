#include "capture/describe/digester.h"

#include "capture/describe/describer.h"
#include "capture/describe/tensor_memory.h"

namespace simple_trace::capture {
namespace {

// Reaches protected members of TensorImpl. Its accessors would each ask whether they are
// overridden.
struct RawTensor : c10::TensorImpl {
  static bool has_own_strides(const c10::TensorImpl& impl) {
    return (impl.*&RawTensor::matches_policy)(SizesStridesPolicy::CustomStrides);
  }
  static const c10::impl::SizesAndStrides& layout_of(const c10::TensorImpl& impl) {
    return impl.*&RawTensor::sizes_and_strides_;
  }
  static int64_t offset_of(const c10::TensorImpl& impl) {
    return impl.*&RawTensor::storage_offset_;
  }
  static int64_t numel_of(const c10::TensorImpl& impl) { return impl.*&RawTensor::numel_; }
};

}  // namespace

[[gnu::flatten, gnu::noinline]] void Digester::add(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || impl.is_wrapped_number() || !is_plain(tensor) ||
      RawTensor::has_own_strides(impl)) [[unlikely]] {
    return add_number_or_none(tensor);
  }
  if (first_tensor_ == nullptr) first_tensor_ = &impl;
  const auto* name = seeks_names_ ? names_.find_or_search(tensor) : names_.find(tensor);
  Operand& operand = out_.operands.emplace_back();
  operand.number = storage_number(storage);
  copy_name(name, operand);

  const auto [is_trainable, is_in_graph] = autograd_flags(tensor);
  const c10::impl::SizesAndStrides& layout = RawTensor::layout_of(impl);
  const uint64_t dimensions = layout.size();
  const c10::ScalarType dtype = tensor.scalar_type();
  const bool is_as_large = RawTensor::numel_of(impl) * impl.dtype().itemsize() >= storage->nbytes();
  const uint64_t form = dimensions << 48 | note_device(own_device(tensor)) << 24 |
                        static_cast<uint64_t>(dtype) << 16 | uint64_t{is_trainable} << 10 |
                        uint64_t{is_in_graph} << 9 | uint64_t{is_as_large} << 8 |
                        static_cast<uint64_t>(Tag::Tensor);
  uint64_t hash = extend_hash(hash_, RawTensor::offset_of(impl), form);
  const int64_t* sizes = layout.sizes_data();
  const int64_t* strides = layout.strides_data();
  for (size_t d = 0; d < dimensions; ++d) hash = extend_hash(hash, sizes[d], strides[d]);
  hash_ = hash;
}

[[gnu::noinline]] void Digester::add_number_or_none(const at::Tensor& tensor) {
  const c10::IValue number = wrapped_number(tensor);
  is_possible_ &= !tensor.defined() || !number.isNone();
  add(number);
}

void Digester::add(const c10::Scalar& number) {
  if (number.isSymbolic() || number.isComplex() || number.type() == c10::kUInt64) {
    is_possible_ = false;
  } else if (number.isFloatingPoint()) {
    add(number.toDouble());
  } else {
    number.isBoolean() ? add(number.toBool()) : add(number.toLong());
  }
}

[[gnu::noinline]] void Digester::add(c10::SymIntArrayRef numbers) {
  uint64_t hash = extend_hash(hash_, numbers.size(), static_cast<uint64_t>(Tag::List));
  bool is_concrete = true;
  for (const c10::SymInt& number : numbers) {
    is_concrete &= !number.is_heap_allocated();
    hash = extend_hash(hash, number.as_int_unchecked());
  }
  is_possible_ &= is_concrete;
  hash_ = hash;
}

void Digester::add(const c10::IValue& value) {
  if (value.isTensor()) {
    add(value.toTensor());
  } else if (value.isInt()) {
    add(value.toInt());
  } else if (value.isNone()) {
    add_tagged(Tag::None);
  } else if (value.isBool()) {
    add(value.toBool());
  } else if (value.isDouble()) {
    add(value.toDouble());
  } else if (value.isList()) {
    add_list(value.toListRef());
  } else if (value.isDevice()) {
    add(value.toDevice());
  } else if (value.isString()) {
    add_tagged(Tag::String, std::hash<std::string_view>{}(value.toStringRef()));
  } else {
    is_possible_ = false;
  }
}

[[gnu::noinline]] void Digester::add_list(c10::ArrayRef<c10::IValue> items) {
  add_tagged(Tag::List, items.size());
  size_t plain_items = 0;
  for (const c10::IValue& item : items) {
    is_possible_ &= item.isTensor() || (!item.isList() && ++plain_items <= kMaxPlainItems);
    if (!is_possible_) return;
    add(item);
  }
}

}  // namespace simple_trace::capture
