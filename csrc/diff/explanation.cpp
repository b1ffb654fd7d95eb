#include "diff/explanation.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "diff/settings.h"
#include "model/operands.h"
#include "report/value_text.h"

namespace simple_trace::diff {
namespace {

// In the order of Difference::Kind.
constexpr NameAndText kWordings[] = {
    {"input", "different input data"},
    {"weights", "different weights"},
    {"received", "different values came from another rank"},
    {"other_tensor", "a different tensor was passed"},
    {"random", "a different random draw"},
    {"argument", "a different argument"},
    {"overwritten", "an input was overwritten in place"},
    {"other_op", "different ops"},
    {"raised", "only one run ends with an error"},
    {"other_shape", "the runs end with the same values in different shapes"},
    {"other_place", "the same values were written to different parts of a tensor"},
    {"amplified", "the op amplifies a difference that was within the tolerance"},
    {"same_call", "the same call gave another result"},
    {"unknown", "the results differ, and not all inputs have recorded values"},
    {"uninitialised", "uninitialised memory"},
    {"rows", "the op made rows that the other run lacks"},
    {"padding", "the op mixes padding into real values"},
    {"order", "the op made the same rows in another order"},
    {"rows", "the op's results differ in their total norm or sum"},
    {"final_result",
     "a final result differs, and its cause is in ops whose rows cannot be compared"},
    {"collective", "the ranks disagree on a collective"},
    {"unrelated", "the runs are unrelated"}};
static_assert(std::size(kWordings) == static_cast<size_t>(DiffKind::Unrelated) + 1);

// Each argument's name, and its text unless it is a tensor.
std::vector<std::pair<std::string_view, std::string>> plain_arguments(const Call& call) {
  std::vector<std::pair<std::string_view, std::string>> all;
  for (size_t i = 0; i < call.arguments.size();) {
    const Value& head = call.arguments[i];
    Values one;
    const size_t end = i + 1 + (head.kind == Value::Kind::List ? head.integer : 0);
    // One item of a foreach op must read like the op in a loop.
    if (end == i + 2 && call.op->has(Fact::ByItem)) ++i;
    for (; i < end; ++i) {
      Value& copy = one.add(Value::Kind::None) = call.arguments[i];
      copy.name = {};
      if (copy.kind == Value::Kind::Tensor) copy = {.kind = Value::Kind::Word, .text = "a tensor"};
    }
    all.emplace_back(head.name.text(), values_text(one));
  }
  return all;
}

// The call as it would be for one item, if it works item by item.
Call item_of(Call call, int64_t item) {
  if (const int64_t items = model::count_items(call); items > 0)
    model::select_item(Call(call), {std::min(item, items - 1), items}, call);
  return call;
}

std::string differing_arguments(const Call& a, const Call& b) {
  const auto left = plain_arguments(a);
  const auto right = plain_arguments(b);
  std::string text;
  for (size_t i = 0; i < std::min(left.size(), right.size()); ++i) {
    if (left[i].second == right[i].second) continue;
    text += fmt::format("{}{} is {} in a and {} in b", text.empty() ? ": " : "; ", left[i].first,
                        left[i].second, right[i].second);
  }
  return text;
}

std::string input_name(const Call& call, size_t nth_input) {
  Symbol name;
  for (const Value& argument : call.arguments) {
    if (!argument.name.empty()) name = argument.name;
    if (model::is_input(call, argument) && nth_input-- == 0)
      return fmt::format(", in the argument '{}'", name.text());
  }
  return "";
}

std::string cause_text(const Difference& difference, const Call& a, const Call& b) {
  std::string text(kWordings[static_cast<size_t>(difference.kind)].text);
  if (difference.kind == DiffKind::OtherShape) return text;
  if (difference.only_a != difference.only_b) {
    const std::string_view op = (difference.only_a ? a : b).op->name.text();
    const std::string_view other =
        difference.kind == DiffKind::Collective || difference.kind == DiffKind::Raised
            ? "ended or stopped at the op shown"
        : difference.ends_run ? "kept the value as it was, and ended with the op shown"
                              : "went straight on to the op shown";
    return text + fmt::format(": only {} ran {}; {} {}", difference.only_a ? 'a' : 'b', op,
                              difference.only_a ? 'b' : 'a', other);
  }
  if (difference.kind == DiffKind::Unrelated) return text + ": too few of their ops correspond";
  if (difference.by_gradient)
    return "the op's gradient has rows that the other run lacks, so it has other weights or "
           "targets";
  if (difference.kind == DiffKind::FinalResult) return text;
  const bool is_same_op = plain_name(a.op->name.text()) == plain_name(b.op->name.text());
  if (difference.kind == DiffKind::Argument && is_same_op) return text + differing_arguments(a, b);
  if (a.op->name_without_overload() != b.op->name_without_overload())
    return text + fmt::format(": {} in a, {} in b", a.op->name.text(), b.op->name.text());
  if (difference.kind == DiffKind::OtherOp && difference.only_a)
    return text + ": the runs part at these two calls, and do not meet again";
  if (difference.kind == DiffKind::Collective) return text + ": its shapes, dtypes or root differ";
  return difference.input && !difference.only_a ? text + input_name(a, *difference.input) : text;
}

// One call by the program can lead to different ops, as attention with and without dropout does.
std::string differing_outer_arguments(Sides sides) {
  const auto outer = [&](size_t side) -> const Call& {
    const std::optional<Call>& outermost = sides[side].outermost;
    return outermost ? *outermost : sides[side].whole.call;
  };
  if (outer(0).op->name != outer(1).op->name) return "";
  const std::string arguments = differing_arguments(outer(0), outer(1));
  return arguments.empty() ? "" : fmt::format("; in {}{}", outer(0).op->name.text(), arguments);
}

}  // namespace

std::string_view kind_name(Difference::Kind kind) {
  return kWordings[static_cast<size_t>(kind)].name;
}

std::string explanation(const Difference& difference, Sides sides) {
  std::string text = cause_text(difference, item_of(sides[0].whole.call, difference.items[0]),
                                item_of(sides[1].whole.call, difference.items[1]));
  if (difference.permuted)
    text += "; the values are permuted: they are the same numbers in another order";
  if (difference.kind != DiffKind::OtherOp || (difference.only_a == difference.only_b &&
                                               sides[0].whole.call.op == sides[1].whole.call.op)) {
    return text;
  }
  if (const std::string outer =
          difference.only_a == difference.only_b ? differing_outer_arguments(sides) : "";
      !outer.empty())
    return text + outer;
  for (const std::string& clause : one_sided_settings(difference.settings)) text += "; " + clause;
  return text;
}

}  // namespace simple_trace::diff
