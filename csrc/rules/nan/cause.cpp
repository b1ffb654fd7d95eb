#include "rules/nan/cause.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>

#include "model/operands.h"
#include "rules/nan/origin.h"
#include "stats/moments.h"

namespace simple_trace::rules::nan {
namespace {

using Inputs = std::span<const Value* const>;

constexpr double kLargestSafeToSquare = 1e18;

// The range of the nth tensor or number among the inputs.
std::optional<stats::Summary> operand(Inputs inputs, size_t n) {
  for (const Value* value : inputs) {
    const std::optional<double> number = model::number_in(*value);
    if ((!number && value->kind != Value::Kind::Tensor) || n-- > 0) continue;
    if (!number) return value->tensor.stats.summary;
    return stats::Summary{.min = *number, .max = *number};
  }
  return std::nullopt;
}

bool touches_zero(const std::optional<stats::Summary>& range) {
  return range && (range->min == 0 || range->max == 0);
}

// Whether the tensor holds only zeros and ones. Between 0 and 1, only those equal their squares, so
// it does if its sum equals its sum of squares.
bool is_mask(const Value& value, const Op* maker) {
  const auto& summary = value.tensor.stats.summary;
  if (value.kind != Value::Kind::Tensor || !summary || summary->min != 0 || summary->max > 1)
    return false;
  // Saturated probabilities look the same, but their zeros are an accident.
  if (maker != nullptr && maker->has(Fact::Saturates)) return false;
  const double ones = summary->mean * value.tensor.elements();
  return summary->max == 1 && std::abs(summary->norm * summary->norm - ones) <= 1e-6 * ones;
}

bool has_argument(Inputs inputs, bool (*test)(double)) {
  return std::ranges::any_of(inputs, [&](const Value* value) {
    // As the order of a norm or as a bound, infinity is not a value that gets into the result.
    const std::string_view name = value->name.text();
    const bool is_setting = name == "p" || name == "ord" || name == "min" || name == "max";
    return value->kind == Value::Kind::Float && test(value->real) && !is_setting;
  });
}

std::string nan_from_inf(const Op& op, Inputs inputs) {
  const bool has_posinf = std::ranges::any_of(inputs, [](const Value* input) {
    return count_in(input->tensor.stats.summary, kPosInf) > 0;
  });
  if (op.has(Fact::NormalisesRows, Fact::Attention))
    return has_posinf ? "inf - inf" : "a row that is all -inf";
  if (op.has(Fact::Mul)) return "0 * inf";
  if (op.has(Fact::AddsProducts)) return "0 * inf, or inf - inf";
  if (op.has(Fact::Adds)) return "inf - inf";
  return op.has(Fact::Div) ? "inf / inf" : "";
}

std::string nan_from_finite(const Op& op, Inputs inputs) {
  if (op.has(Fact::Logarithm, Fact::Log1p)) return "log of a negative number";
  if (op.has(Fact::Sqrt, Fact::Rsqrt)) return "square root of a negative number";
  if (op.has(Fact::Div, Fact::Addcdiv)) return "0/0";
  if (op.has(Fact::Remainder)) return "remainder of a division by zero";
  if (op.has(Fact::Pow)) return "a negative number to a fractional power";
  if (op.has(Fact::NeedsUnitRange)) return "an input outside [-1, 1]";
  if (op.has(Fact::Acosh)) return "an input below 1";
  const bool empty = !inputs.empty() && inputs[0]->kind == Value::Kind::Tensor &&
                     inputs[0]->tensor.elements() == 0;
  if (empty && op.has(Fact::Averages)) return "0/0: a mean of no elements";
  const auto range = operand(inputs, 0);
  const bool may_overflow = range && stats::largest_magnitude(*range) > kLargestSafeToSquare;
  if (op.has(Fact::Variance) && !may_overflow) return "0/0: the variance of too few elements";
  return op.has(Fact::NllLoss) ? "0/0: every target is ignored or has weight 0" : "";
}

// The position of the operand that the op divides by, if it divides.
std::optional<size_t> divisor_position(const Op& op) {
  if (op.has(Fact::Reciprocal, Fact::Rsqrt)) return 0;
  if (op.has(Fact::Div)) return 1;
  return op.has(Fact::Addcdiv) ? std::optional<size_t>(2) : std::nullopt;
}

Cause inf_from_finite(const Op& op, Inputs inputs, const TensorInfo& result) {
  const auto exact = [](const char* text) { return Cause{.text = text, .is_exact = true}; };
  if (op.has(Fact::Logarithm)) return exact("log of 0");
  if (op.has(Fact::Log1p)) return exact("log of 0, from an input of -1");
  if (op.has(Fact::InfiniteAtRangeEnd)) return exact("an input at the very end of its range");
  if (op.has(Fact::CtcLoss)) return {"an input too short for its target"};
  const auto exponent = operand(inputs, 1);
  const bool inverts = op.has(Fact::Pow) && (!exponent || exponent->min < 0);
  if (const auto position = inverts ? 0 : divisor_position(op)) {
    const auto divisor = operand(inputs, *position);
    if (touches_zero(divisor)) return exact("division by zero");
    if (!divisor || (divisor->min < 0 && divisor->max > 0))
      return {"division by zero, or by nearly zero"};
  } else if (!op.has(Fact::OverflowsBothWays, Fact::OverflowsToInf, Fact::Attention)) {
    return {};
  }
  // The op did not divide by zero, so its result was simply too large.
  return {fmt::format("{} overflow", result.dtype.text()), true};
}

}  // namespace

Cause find_cause(const Op& op, Inputs inputs, const TensorInfo& result, bool inf_came_in,
                 const Op* input_maker) {
  const bool inf_argument = has_argument(inputs, [](double number) { return std::isinf(number); });
  // The statistics of a fused kernel's inputs and results prove nothing about the ops inside it.
  if (op.is_fused_kernel()) {
    const bool masks = inf_argument && result.stats.summary->nan == 0;
    return masks ? Cause{.text = "an infinite constant", .deliberate = true} : Cause{};
  }
  if (result.stats.summary->nan == 0) {
    if (inf_argument) return {.text = "an infinite argument", .deliberate = true};
    if (op.has(Fact::Logarithm) && !inputs.empty() && is_mask(*inputs[0], input_maker)) {
      return {.text = "log of a mask of zeros and ones", .deliberate = true};
    }
    const Cause cause = inf_from_finite(op, inputs, result);
    return cause.overflow && inf_came_in ? Cause{} : cause;
  }
  if (has_argument(inputs, [](double number) { return std::isnan(number); })) {
    return {.text = "a NaN argument", .deliberate = op.has(Fact::FillsWithArgument)};
  }
  if (inf_came_in || inf_argument) return {nan_from_inf(op, inputs)};
  if (std::string text = nan_from_finite(op, inputs); !text.empty()) return {std::move(text)};
  // A sum of products can overflow in both directions, and inf - inf then gives NaN.
  const Cause cause = inf_from_finite(op, inputs, result);
  return cause.overflow && !op.has(Fact::OverflowsToInf) ? cause : Cause{};
}

bool fills_in_non_finite(const Op& op, Inputs inputs) {
  return op.has(Fact::FillsWithArgument) &&
         has_argument(inputs, [](double number) { return !std::isfinite(number); });
}

bool has_known_bound(const Op& op) {
  return op.has(Fact::KeepsFinite, Fact::BoundedByProduct, Fact::BoundedBySum, Fact::Logarithm,
                Fact::Log1p, Fact::Sqrt, Fact::Exp) ||
         divisor_position(op);
}

bool must_stay_finite(const Op& op, Inputs inputs, const TensorInfo& result) {
  // An upper bound for any sum of products in which each operand appears at most once.
  double bound = 1;
  double terms = 1;
  for (const Value* input : inputs) {
    const auto range = operand({&input, 1}, 0);
    if (input->kind == Value::Kind::Tensor && (!range || !range->all_finite())) return false;
    if (range) bound *= 1 + std::max(std::abs(range->min), std::abs(range->max));
    if (input->kind == Value::Kind::Tensor) terms = std::max(terms, input->tensor.elements());
  }
  const std::string_view dtype = result.dtype.text();
  const double limit = dtype.starts_with("float8") ? 200 : dtype == "float16" ? 6e4 : 1e38;
  const auto first = operand(inputs, 0);
  if (!first || !std::isfinite(bound)) return false;
  if (op.has(Fact::KeepsFinite)) return true;
  if (op.has(Fact::BoundedByProduct)) return 2 * bound < limit;
  if (op.has(Fact::BoundedBySum)) return terms * bound < limit;
  if (op.has(Fact::Logarithm, Fact::Log1p)) return first->min > 0;
  if (op.has(Fact::Sqrt)) return first->min >= 0;
  if (op.has(Fact::Exp)) return first->max < std::log(limit);
  const auto position = divisor_position(op);
  const auto divisor = position ? operand(inputs, *position) : std::nullopt;
  return divisor && bound < limit * divisor->min;
}

bool looks_deliberate(const TensorInfo& tensor) {
  const stats::Summary& summary = *tensor.stats.summary;
  return tensor.elements() == 1 ||
         (summary.nan == 0 && !summary.uncounted && !(summary.min < summary.max));
}

}  // namespace simple_trace::rules::nan
