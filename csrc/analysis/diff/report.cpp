#include "analysis/diff/report.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "format/json.h"
#include "format/report.h"
#include "format/value_text.h"

namespace simple_trace::analysis::diff {
namespace {

using Json = nlohmann::ordered_json;
using Reason = Difference::Kind;
using Sides = std::span<const recording::Excerpt>;

constexpr size_t kMaxRisesShown = 12;
constexpr size_t kMaxResultsLength = 400;

struct Wording {
  std::string_view name;
  std::string_view text;
};
// In the order of Difference::Kind.
constexpr Wording kWordings[] = {
    {"input", "different input data"},
    {"weights", "different weights"},
    {"received", "different values came from another rank"},
    {"other_tensor", "a different tensor was passed"},
    {"random", "a different random draw"},
    {"argument", "a different argument"},
    {"overwritten", "an input was overwritten in place"},
    {"other_op", "different ops"},
    {"amplified", "the op amplifies a difference that was within the tolerance"},
    {"same_call", "the same call gave another result"},
    {"unknown", "the results differ, and not all inputs have recorded values"},
    {"uninitialised", "uninitialised memory"},
    {"collective", "the ranks disagree on a collective"},
    {"unrelated", "the runs are unrelated"}};
static_assert(std::size(kWordings) == static_cast<size_t>(Reason::Unrelated) + 1);

// Each argument's name, and its text unless it is a tensor.
std::vector<std::pair<std::string_view, std::string>> plain_arguments(const Call& call) {
  std::vector<std::pair<std::string_view, std::string>> all;
  for (size_t i = 0; i < call.arguments.size();) {
    const Value& head = call.arguments[i];
    Values one;
    for (const size_t end = i + 1 + (head.kind == Value::Kind::List ? head.integer : 0); i < end;
         ++i) {
      Value& copy = one.add(Value::Kind::None) = call.arguments[i];
      copy.name = {};
      if (copy.kind == Value::Kind::Tensor) copy = {.kind = Value::Kind::Word, .text = "a tensor"};
    }
    all.emplace_back(head.name.text(), values_text(one));
  }
  return all;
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

std::string input_name(const Call& call, size_t nth_read) {
  if (call.op->name.text().starts_with("aten::_foreach_")) return "";  // it was compared by item
  Symbol name;
  for (const Value& argument : call.arguments) {
    if (!argument.name.empty()) name = argument.name;
    const bool is_read = argument.kind == Value::Kind::Tensor &&
                         !(argument.tensor.written && call.op->is(Op::kOverwrites));
    if (is_read && nth_read-- == 0) return fmt::format(", in the argument '{}'", name.text());
  }
  return "";
}

std::string explanation(const Difference& difference, Sides sides) {
  const Call& a = sides[0].whole.call;
  const Call& b = sides[1].whole.call;
  std::string text(kWordings[static_cast<size_t>(difference.kind)].text);
  if (difference.only_a != difference.only_b) {
    const std::string_view op = (difference.only_a ? a : b).op->name.text();
    const std::string_view other = difference.kind == Reason::Collective
                                       ? "ended or stopped at the op shown"
                                       : "went straight on to the op shown";
    return text + fmt::format(": only {} ran {}; {} {}", difference.only_a ? 'a' : 'b', op,
                              difference.only_a ? 'b' : 'a', other);
  }
  if (difference.kind == Reason::Unrelated) return text + ": too few of their ops correspond";
  if (a.op->name_without_overload() != b.op->name_without_overload())
    return text + fmt::format(": {} in a, {} in b", a.op->name.text(), b.op->name.text());
  if (difference.kind == Reason::Collective) return text + ": its shapes, dtypes or root differ";
  if (difference.kind == Reason::Argument) return text + differing_arguments(a, b);
  return difference.input && !difference.only_a ? text + input_name(a, *difference.input) : text;
}

std::string side_text(char side, const std::filesystem::path& path,
                      const recording::Excerpt& excerpt) {
  const Call& call = excerpt.whole.call;
  const std::string results = values_text(call.results);
  return fmt::format("{}: {}, in {}\n", side, op_title(call, excerpt.outermost),
                     escaped(path.native())) +
         location_fields(call) + input_fields(call) +
         (call.raised ? report_field("error", call.message())
                      : report_field("results", prefix(results, kMaxResultsLength)));
}

// The first rise is from nothing, so it is the jump only if there is no other.
size_t largest_jump(const std::vector<Rise>& growth) {
  size_t jump = 0;
  const auto factor = [&](size_t i) {
    return i == 0 ? 0 : growth[i].distance / growth[i - 1].distance;
  };
  for (size_t i = 1; i < growth.size(); ++i) jump = factor(i) > factor(jump) ? i : jump;
  return jump;
}

std::string growth_text(const std::vector<Rise>& growth) {
  if (growth.empty()) return "";
  const size_t jump = largest_jump(growth);
  const size_t stride = (growth.size() + kMaxRisesShown - 1) / kMaxRisesShown;
  std::string text = "\nHow the relative distance grows (estimated, to about 20%):\n";
  for (size_t i = 0; i < growth.size(); ++i) {
    if (i % stride != 0 && i != jump && i + 1 != jump && i + 1 != growth.size()) continue;
    const Rise& rise = growth[i];
    const Where where{
        .phase = rise.phase, .step = rise.step, .site = rise.site, .label = {}, .node = {}};
    text += fmt::format("  {:<9.2g}step {}: {}{}\n", rise.distance, rise.step,
                        escaped(location_text(*rise.op, where)),
                        i == jump && i > 0 ? "  <- the largest jump" : "");
  }
  return text;
}

Json optional_json(const auto& value) {
  return value ? Json(*value) : Json();
}

Json symbol_json(Symbol symbol) {
  return symbol.empty() ? Json() : Json(symbol.text());
}

Json difference_json(const Difference& difference, Sides sides) {
  Json json;
  for (size_t i = 0; i < 2; ++i)
    json[i == 0 ? "a" : "b"] = call_json(sides[i].whole.call, sides[i].whole.returned);
  json["kind"] = kWordings[static_cast<size_t>(difference.kind)].name;
  json["explanation"] = explanation(difference, sides);
  json["equal_inputs"] = optional_json(difference.equal_inputs);
  json["distance"] = optional_json(difference.distance);
  for (const recording::Excerpt& side : sides)
    json["called_through"].push_back(side.outermost ? symbol_json(side.outermost->op->name)
                                                    : Json());
  return json;
}

}  // namespace

DiffReport::DiffReport(Comparison found, const std::filesystem::path& a,
                       const std::filesystem::path& b, double tolerance)
    : comparison(std::move(found)), rtol(tolerance), paths{a, b} {
  const std::optional<Difference>& shown =
      comparison.first ? comparison.first : comparison.first_healed;
  if (!shown) return;
  sides.push_back(recording::read_excerpts(a, {&shown->a, 1})[0]);
  sides.push_back(recording::read_excerpts(b, {&shown->b, 1})[0]);
}

std::string DiffReport::text() const {
  const std::optional<Difference>& first = comparison.first;
  std::string text;
  if (!first && comparison.ranks_compared > 0) {
    text = fmt::format(
        "{} {} ranks agree on their collectives. Their values were not compared.\n",
        comparison.has_gaps ? "Incomplete: some ranks are missing, and the other" : "The",
        comparison.ranks_compared);
  } else if (!first) {
    text =
        comparison.has_gaps
            ? "Incomplete: some values are missing (see the notes), and the rest show no difference"
            : "No difference";
    text += rtol > 0 ? fmt::format(" beyond a relative distance of {}.\n", rtol) : ".\n";
  } else if (first->kind == Reason::Unrelated) {
    text = "No comparison: " + explanation(*first, sides) + ".\n";
  } else {
    text = "First difference: " + escaped(explanation(*first, sides)) + "\n";
    if (first->equal_inputs)
      text += report_field("inputs", !*first->equal_inputs ? "not equal"
                                     : rtol > 0            ? "equal within the tolerance"
                                                           : "equal");
    if (first->distance)
      text += report_field("distance", fmt::format("about {:.2g}, relative", *first->distance));
    text += side_text('a', paths[0], sides[0]) + side_text('b', paths[1], sides[1]);
  }
  if (rtol > 0) text += growth_text(comparison.growth);
  if (first ? first->kind != Reason::Collective : comparison.ranks_compared == 0)
    text += fmt::format("\n{} pairs of ops compared; {} ops only in a, {} only in b.\n",
                        comparison.pairs, comparison.only_a, comparison.only_b);
  if (!first && comparison.first_healed) {
    const Call& call = sides[0].whole.call;
    text += fmt::format("{} difference(s) healed, the first at {}.\n", comparison.healed,
                        escaped(location_text(*call.op, call.where)));
  }
  for (const std::string& note : comparison.notes) text += "Note: " + note + ".\n";
  return text;
}

std::string DiffReport::json() const {
  const std::optional<Difference>& first = comparison.first;
  Json growth = Json::array();
  const size_t jump = largest_jump(comparison.growth);
  for (const Rise& rise : comparison.growth) {
    growth.push_back({{"distance", rise.distance},
                      {"step", rise.step},
                      {"op", rise.op->name.text()},
                      {"module", symbol_json(rise.site->module)},
                      {"file", symbol_json(rise.site->file)},
                      {"line", rise.site->file.empty() ? Json() : Json(rise.site->line)},
                      {"largest_jump", growth.size() == jump}});
  }
  return json_text({{"first_difference", first ? difference_json(*first, sides) : Json()},
                    {"pairs", comparison.pairs},
                    {"only_in_a", comparison.only_a},
                    {"only_in_b", comparison.only_b},
                    {"healed", comparison.healed},
                    {"growth", std::move(growth)},
                    {"notes", comparison.notes}}) +
         '\n';
}

}  // namespace simple_trace::analysis::diff
