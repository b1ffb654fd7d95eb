#include "ops/op_tests.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "base/escaping.h"
#include "model/operands.h"
#include "ops/harness.py.h"
#include "report/json.h"

namespace simple_trace::cli {
namespace {

constexpr std::string_view kPlaceOfCases = "@CASES@";

// Empty unless it is a tensor, or a device argument that was given.
std::string_view device_of(const Value& value) {
  if (value.kind == Value::Kind::Tensor) return value.tensor.device.text();
  const bool names_one = value.kind == Value::Kind::Word && value.name.text() == "device";
  return names_one ? std::string_view(value.text) : std::string_view();
}

bool uses_accelerator(const OpSignature& signature) {
  return std::ranges::any_of(signature.call.arguments, [](const Value& value) {
    const std::string_view device = device_of(value);
    return !device.empty() && device != "cpu" && device != "meta";
  });
}

// Loading a model runs many ops that ask nothing of any device.
bool computes_on_a_device(const OpSignature& signature) {
  const auto any = [&](const auto& holds) {
    return std::ranges::any_of(signature.call.arguments, holds);
  };
  return any([](const Value& value) {
           return value.kind == Value::Kind::Tensor || value.name.text() == "device";
         }) &&
         !any([](const Value& value) {
           return device_of(value) == "meta" ||
                  (value.kind == Value::Kind::Word && value.text == "Storage");
         });
}

// Autocast and the like choose other ops to call, and those are tested themselves.
bool is_transform(const Op& op) {
  return op.is(Op::kDelegates) && !has_composite_kernel(op);
}

bool is_testable(const OpSignature& signature, bool has_accelerator) {
  const Op& op = *signature.call.op;
  return signature.is_asked_for && signature.returned && computes_on_a_device(signature) &&
         !is_transform(op) && !op.is(Op::kCollective | Op::kCompiled | Op::kReplay) &&
         !op.has(Fact::Bookkeeping, Fact::Collective) &&
         has_accelerator == uses_accelerator(signature);
}

Json tensor_case(const TensorInfo& tensor, const std::optional<ValueRange>& range,
                 bool has_accelerator) {
  Json json{{"dtype", tensor.dtype.text()}, {"shape", tensor.shape}};
  if (!tensor.strides.empty()) json["strides"] = tensor.strides;
  if (tensor.offset != 0) json["offset"] = tensor.offset;
  if (!tensor.form.empty()) json["form"] = tensor.form.text();
  if (has_accelerator && tensor.device.text() == "cpu") json["on_host"] = true;
  if (range) json["range"] = {range->min, range->max, range->mean, range->deviation};
  if (range && range->negative_infinities > 0) json["masked"] = range->negative_infinities;
  return json;
}

// Unlike the JSON of a call, this tells a word from a string, and an infinity from either.
Json value_case(const OpSignature& signature, size_t position, bool has_accelerator) {
  const Value& value = signature.call.arguments[position];
  switch (value.kind) {
    case Value::Kind::Bool: return value.integer != 0;
    case Value::Kind::Int: return value.integer;
    case Value::Kind::Float: return {{"float", fmt::format("{}", value.real)}};
    case Value::Kind::String: return value.text;
    case Value::Kind::Word:
      if (value.name.text() != "device") return {{"word", value.text}};
      return {{"device", value.text}, {"on_host", has_accelerator && value.text == "cpu"}};
    case Value::Kind::Tensor:
      return tensor_case(value.tensor, signature.ranges[position], has_accelerator);
    default: return nullptr;
  }
}

Json arguments_case(const OpSignature& signature, bool has_accelerator) {
  const Values& values = signature.call.arguments;
  Json arguments = Json::array();
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].kind != Value::Kind::List) {
      arguments.push_back(value_case(signature, i, has_accelerator));
      continue;
    }
    Json& items = arguments.emplace_back(Json::array());
    for (const size_t last = i + values[i].integer; i < last;)
      items.push_back(value_case(signature, ++i, has_accelerator));
  }
  return arguments;
}

}  // namespace

OpTests write_op_tests(const std::vector<OpSignature>& signatures) {
  const bool has_accelerator = std::ranges::any_of(signatures, uses_accelerator);
  OpTests tests;
  std::string cases;
  for (size_t number = 0; number < signatures.size(); ++number) {
    const OpSignature& signature = signatures[number];
    if (!is_testable(signature, has_accelerator)) continue;
    const Call& call = signature.call;
    const std::string_view compares = call.op->is(Op::kAllocation)        ? "shapes"
                                      : model::draws_random_numbers(call) ? "statistics"
                                                                          : "values";
    const Json test{{"number", number},
                    {"op", call.op->name.text()},
                    {"compares", compares},
                    {"parts", signature.parts},
                    {"arguments", arguments_case(signature, has_accelerator)}};
    cases += test.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + '\n';
    ++tests.count;
  }
  tests.source = kOpTestHarness;
  tests.source.replace(tests.source.find(kPlaceOfCases), kPlaceOfCases.size() + 1,
                       without_apostrophes(cases));
  return tests;
}

}  // namespace simple_trace::cli
