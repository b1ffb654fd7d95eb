#include "analysis/nan/cause.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>

namespace simple_trace::analysis {
namespace {

using Names = std::initializer_list<std::string_view>;
using Inputs = std::span<const Value* const>;

bool is_one_of(std::string_view name, Names names) {
  return std::ranges::count(names, name) > 0;
}

bool mentions(std::string_view name, Names parts) {
  return std::ranges::any_of(parts,
                             [&](auto part) { return name.find(part) != std::string_view::npos; });
}

double count_of(const TensorInfo& tensor) {
  double count = 1;
  for (const int64_t size : tensor.shape) count *= static_cast<double>(size);
  return count;
}

// The range of the nth tensor or number among the inputs.
std::optional<values::Summary> operand(Inputs inputs, size_t n) {
  for (const Value* value : inputs) {
    const bool is_number = value->kind == Value::Kind::Float || value->kind == Value::Kind::Int;
    if ((!is_number && value->kind != Value::Kind::Tensor) || n-- > 0) continue;
    if (!is_number) return value->tensor.figures.summary;
    const double number =
        value->kind == Value::Kind::Float ? value->real : static_cast<double>(value->integer);
    return values::Summary{.min = number, .max = number};
  }
  return std::nullopt;
}

bool touches_zero(const std::optional<values::Summary>& range) {
  return range && (range->min == 0 || range->max == 0);
}

// Between 0 and 1, only those two equal their squares.
bool is_mask(const Value& value, const Op* maker) {
  const auto& summary = value.tensor.figures.summary;
  if (value.kind != Value::Kind::Tensor || !summary || summary->min != 0 || summary->max > 1)
    return false;
  // Probabilities that have saturated look the same, but nobody meant them to.
  if (maker != nullptr &&
      mentions(plain_name(*maker), {"softmax", "sigmoid", "exp", "relu", "clamp"}))
    return false;
  const double ones = summary->mean * count_of(value.tensor);
  return summary->max == 1 && std::abs(summary->norm * summary->norm - ones) <= 1e-6 * ones;
}

bool has_argument(Inputs inputs, bool (*test)(double)) {
  return std::ranges::any_of(inputs, [&](const Value* value) {
    // As the order of a norm or a bound, infinity is not a value that gets into the result.
    return value->kind == Value::Kind::Float && test(value->real) &&
           !is_one_of(value->name.text(), {"p", "ord", "min", "max"});
  });
}

std::string nan_from_inf(std::string_view name) {
  if (mentions(name, {"softmax", "attention", "logsumexp"})) return "a row that is all -inf";
  if (is_one_of(name, {"mul", "mm", "bmm", "addmm", "baddbmm", "mv", "dot"})) {
    return name == "mul" ? "0 * inf" : "0 * inf, or inf - inf";
  }
  if (is_one_of(name, {"add", "sub", "rsub", "sum", "mean"})) return "inf - inf";
  return name == "div" ? "inf / inf" : "";
}

std::string nan_from_finite(std::string_view name, Inputs inputs) {
  if (is_one_of(name, {"log", "log2", "log10", "log1p"})) return "log of a negative number";
  if (is_one_of(name, {"sqrt", "rsqrt"})) return "square root of a negative number";
  if (is_one_of(name, {"div", "addcdiv"})) return "0/0";
  if (is_one_of(name, {"remainder", "fmod"})) return "remainder of a division by zero";
  if (name == "pow") return "a negative number to a fractional power";
  if (is_one_of(name, {"acos", "asin", "atanh", "erfinv"})) return "an input outside [-1, 1]";
  if (name == "acosh") return "an input below 1";
  const bool empty =
      !inputs.empty() && inputs[0]->kind == Value::Kind::Tensor && count_of(inputs[0]->tensor) == 0;
  if (empty && mentions(name, {"mean", "loss", "var", "std", "entropy"}))
    return "0/0: a mean of no elements";
  if (is_one_of(name, {"var", "std", "var_mean", "std_mean"}))
    return "0/0: the variance of too few elements";
  if (name.starts_with("nll_loss") && name.ends_with("forward")) {
    return "0/0: every target is ignored or has weight 0";
  }
  return "";
}

Cause inf_from_finite(std::string_view name, Inputs inputs, const TensorInfo& result) {
  if (is_one_of(name, {"log", "log2", "log10"})) return {"log of 0"};
  if (name == "log1p") return {"log of 0, from an input of -1"};
  if (is_one_of(name, {"atanh", "erfinv", "logit"}))
    return {"an input at the very end of its range"};
  if (name == "ctc_loss") return {"an input too short for its target"};
  const auto exponent = operand(inputs, 1);
  const bool inverts = is_one_of(name, {"reciprocal", "rsqrt"}) ||
                       (name == "pow" && (!exponent || exponent->min < 0));
  if (inverts || name == "div" || name == "addcdiv") {
    const auto divisor = operand(inputs, inverts ? 0 : name == "div" ? 1 : 2);
    if (touches_zero(divisor)) return {"division by zero"};
    if (!divisor || (divisor->min < 0 && divisor->max > 0))
      return {"division by zero, or by nearly zero"};
  } else if (!name.ends_with("mm") &&
             !mentions(name, {"mv",       "dot",     "add",  "sub",  "mul",  "exp",   "pow",
                              "sum",      "prod",    "mean", "var",  "norm", "conv",  "copy",
                              "mse_loss", "l1_loss", "lerp", "cosh", "sinh", "linear"})) {
    return {};
  }
  // These ops have no pole, or kept clear of it.
  return {fmt::format("{} overflow", result.dtype.text()), true};
}

}  // namespace

std::string_view plain_name(const Op& op) {
  std::string_view name = op.name_without_overload();
  if (!name.starts_with("aten::")) return name;
  for (const std::string_view start : {"aten::", "_foreach", "_"}) {
    if (name.starts_with(start)) name.remove_prefix(start.size());
  }
  return name.substr(0, name.find_last_not_of('_') + 1);
}

Cause find_cause(const Op& op, Inputs inputs, const TensorInfo& result, bool inf_came_in,
                 const Op* input_maker) {
  const std::string_view name = plain_name(op);
  const bool inf_argument = has_argument(inputs, [](double number) { return std::isinf(number); });
  // The figures at a fused kernel's borders prove nothing about the ops inside it.
  if (op.is_fused_kernel()) {
    const bool masks = inf_argument && result.figures.summary->nan == 0;
    return masks ? Cause{.text = "an infinite constant", .deliberate = true} : Cause{};
  }
  if (result.figures.summary->nan == 0) {
    if (inf_argument) return {.text = "an infinite argument", .deliberate = true};
    if (is_one_of(name, {"log", "log2", "log10"}) && !inputs.empty() &&
        is_mask(*inputs[0], input_maker)) {
      return {.text = "log of a mask of zeros and ones", .deliberate = true};
    }
    const Cause cause = inf_from_finite(name, inputs, result);
    return cause.overflow && inf_came_in ? Cause{} : cause;
  }
  if (has_argument(inputs, [](double number) { return std::isnan(number); })) {
    const bool writes_it =
        mentions(name, {"fill", "full", "where", "pad", "scalar_tensor", "scatter", "put", "copy"});
    return {.text = "a NaN argument", .deliberate = writes_it};
  }
  if (inf_came_in || inf_argument) return {nan_from_inf(name)};
  if (std::string text = nan_from_finite(name, inputs); !text.empty()) return {std::move(text)};
  // A sum of products overflows in both directions.
  const Cause cause = inf_from_finite(name, inputs, result);
  return cause.overflow && !mentions(name, {"norm", "copy"}) ? cause : Cause{};
}

bool must_stay_finite(const Op& op, Inputs inputs, const TensorInfo& result) {
  // An upper bound for any sum of products in which each operand appears at most once.
  double bound = 1;
  double terms = 1;
  for (const Value* input : inputs) {
    const auto range = operand({&input, 1}, 0);
    if (input->kind == Value::Kind::Tensor && (!range || !range->all_finite())) return false;
    if (range) bound *= 1 + std::max(std::abs(range->min), std::abs(range->max));
    if (input->kind == Value::Kind::Tensor) terms = std::max(terms, count_of(input->tensor));
  }
  const std::string_view dtype = result.dtype.text();
  const double limit = dtype.starts_with("float8") ? 200 : dtype == "float16" ? 6e4 : 1e38;
  const std::string_view name = plain_name(op);
  const auto first = operand(inputs, 0);
  if (!first || !std::isfinite(bound)) return false;
  // clang-format off
  if (is_one_of(name, {
      "neg", "abs", "sign", "floor", "ceil", "round", "trunc", "sin", "cos", "tanh", "erf", "sigmoid",
      "relu", "silu", "gelu", "mish", "hardswish", "hardsigmoid", "hardtanh", "threshold", "clamp",
      "clamp_min", "clamp_max", "masked_fill", "index_fill", "index_copy", "tril", "triu"})) {
    return true;
  }
  // clang-format on
  if (is_one_of(name, {"add", "sub", "mul", "addcmul", "lerp", "leaky_relu"}))
    return 2 * bound < limit;
  if (is_one_of(name, {"addmm", "baddbmm", "index_add", "scatter_add", "index_put", "cumsum"}))
    return terms * bound < limit;
  if (is_one_of(name, {"log", "log2", "log10", "log1p"})) return first->min > 0;
  if (name == "sqrt") return first->min >= 0;
  if (name == "exp") return first->max < std::log(limit);
  const auto divisor = is_one_of(name, {"reciprocal", "rsqrt"}) ? first
                       : name == "div"                          ? operand(inputs, 1)
                       : name == "addcdiv"                      ? operand(inputs, 2)
                                                                : std::nullopt;
  return divisor && bound < limit * divisor->min;
}

bool looks_deliberate(const TensorInfo& tensor) {
  const values::Summary& summary = *tensor.figures.summary;
  return count_of(tensor) == 1 ||
         (summary.nan == 0 && !summary.uncounted && !(summary.min < summary.max));
}

}  // namespace simple_trace::analysis
