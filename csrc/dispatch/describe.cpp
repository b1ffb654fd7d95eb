#include "dispatch/describe.h"

#include <ATen/core/class_type.h>

#include <algorithm>
#include <span>

#include "dispatch/plain_tensor.h"
#include "trace/spelling.h"

namespace simple_trace::dispatch {
namespace {

using Kind = Value::Kind;

constexpr size_t kMaxStringLength = 200;
constexpr size_t kMaxPlainItems = 256;  // lists of tensors are never cut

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

// In `x + 2` the 2 arrives as a tensor.
bool add_wrapped_number(Values& out, const at::Tensor& tensor, Symbol name) {
  if (!tensor.unsafeGetTensorImpl()->is_wrapped_number() || !is_plain(tensor) || !tensor.is_cpu()) {
    return false;
  }
  switch (tensor.scalar_type()) {
    case at::kDouble: out.add(Kind::Float, name).real = *tensor.const_data_ptr<double>(); break;
    case at::kLong: out.add(Kind::Int, name).integer = *tensor.const_data_ptr<int64_t>(); break;
    case at::kBool:
      out.add(Kind::Bool, name).integer = *tensor.const_data_ptr<bool>() ? 1 : 0;
      break;
    default: return false;
  }
  return true;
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

const std::vector<DescribedTensor>& Describer::add_arguments(Frame& frame,
                                                             c10::ArrayRef<c10::IValue> arguments) {
  tensors_.clear();
  Values& out = frame.call.arguments;
  // Even a hidden op tells which tensors have their values.
  const bool all = frame.shown || frame.lane->session().details.figures.any();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Schema::Argument& declared = frame.serving.schema->arguments[i];
    const size_t start = out.size();
    if (all) add_item(out, arguments[i], &declared);
    if (!declared.written) continue;
    frame.written.emplace_back(i, arguments[i]);
    for (size_t item = start; item < out.size(); ++item) out[item].tensor.written = true;
  }
  return tensors_;
}

const std::vector<DescribedTensor>& Describer::add_results(Frame& frame,
                                                           c10::ArrayRef<c10::IValue> returned) {
  tensors_.clear();
  Values& out = frame.call.results;
  for (const c10::IValue& value : returned) add_item(out, value, nullptr);
  const size_t returned_tensors = tensors_.size();
  for (const auto& [position, value] : frame.written) {
    bool is_new = false;
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      const auto returned_too = std::span(tensors_).first(returned_tensors);
      const auto same = std::ranges::find_if(
          returned_too, [&](const auto& seen) { return seen.tensor->is_same(tensor); });
      if (same != returned_too.end()) out[same->position].tensor.written = true;
      is_new |= same == returned_too.end();
    });
    const size_t start = out.size();
    if (is_new) add_item(out, value, &frame.serving.schema->arguments[position]);
    for (size_t item = start; item < out.size(); ++item) out[item].tensor.written = true;
  }
  return tensors_;
}

void Describer::add_item(Values& out, const c10::IValue& value, const Schema::Argument* declared) {
  const Symbol name = declared != nullptr ? declared->name : Symbol();
  if (value.isTensor()) {
    add_tensor(out, value.toTensor(), name);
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

void Describer::add_tensor(Values& out, const at::Tensor& tensor, Symbol name) {
  if (!tensor.defined()) {
    out.add(Kind::None, name);
  } else if (!add_wrapped_number(out, tensor, name)) {
    tensors_.push_back({&tensor, out.size()});
    tensor_describer_.describe(tensor, out.add(Kind::Tensor, name).tensor);
  }
}

}  // namespace simple_trace::dispatch
