#include "analysis/diff/report.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "analysis/flow/operands.h"
#include "base/text.h"
#include "format/json.h"
#include "format/report.h"
#include "format/value_text.h"

namespace simple_trace::analysis::diff {
namespace {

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

std::string input_name(Call call, size_t nth_input) {
  if (const int64_t items = flow::count_items(call); items > 0)
    flow::select_item(Call(call), {0, items}, call);
  Symbol name;
  for (const Value& argument : call.arguments) {
    if (!argument.name.empty()) name = argument.name;
    if (flow::is_input(call, argument) && nth_input-- == 0)
      return fmt::format(", in the argument '{}'", name.text());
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

void add_side(Finding& finding, char side, const std::filesystem::path& path,
              const recording::Excerpt& excerpt) {
  const Call& call = excerpt.whole.call;
  finding.add_heading(
      fmt::format("{}: {}, in {}", side, op_title(call, excerpt.outermost), path.native()));
  add_location(finding, call);
  add_inputs(finding, call);
  if (call.raised) return finding.add("error", call.message());
  finding.add("results", prefix(values_text(call.results), kMaxResultsLength));
}

// The first rise starts from zero, so it counts as the largest jump only if there is no other.
size_t largest_jump(const std::vector<Rise>& growth) {
  size_t jump = 0;
  const auto factor = [&](size_t i) {
    return i == 0 ? 0 : growth[i].distance / growth[i - 1].distance;
  };
  for (size_t i = 1; i < growth.size(); ++i) jump = factor(i) > factor(jump) ? i : jump;
  return jump;
}

void add_growth(Finding& finding, const std::vector<Rise>& growth) {
  if (growth.empty()) return;
  const size_t jump = largest_jump(growth);
  const size_t stride = (growth.size() + kMaxRisesShown - 1) / kMaxRisesShown;
  finding.add_heading("");
  finding.add_heading("How the relative distance grows (estimated, to about 20%):");
  for (size_t i = 0; i < growth.size(); ++i) {
    if (i % stride != 0 && i != jump && i + 1 != jump && i + 1 != growth.size()) continue;
    const Rise& rise = growth[i];
    const Where where{
        .phase = rise.phase, .step = rise.step, .site = rise.site, .label = {}, .node = {}};
    finding.add(fmt::format("{:.2g}", rise.distance),
                fmt::format("step {}: {}{}", rise.step, location_text(*rise.op, where),
                            i == jump && i > 0 ? "  <- the largest jump" : ""));
  }
}

std::string agreement_text(const Comparison& comparison, double rtol) {
  if (comparison.ranks_compared > 0) {
    return fmt::format(
        "{} {} ranks agree on their collectives. Their values were not compared.",
        comparison.has_gaps ? "Incomplete: some ranks are missing, and the other" : "The",
        comparison.ranks_compared);
  }
  return fmt::format(
      "{}{}.",
      comparison.has_gaps
          ? "Incomplete: some values are missing (see the notes), and the rest show no difference"
          : "No difference",
      rtol > 0 ? fmt::format(" beyond a relative distance of {}", rtol) : "");
}

Json optional_json(const auto& value) {
  return value ? Json(*value) : Json();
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
    json["called_through"].push_back(side.outermost ? name_json(side.outermost->op->name) : Json());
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

Finding DiffReport::finding() const {
  const std::optional<Difference>& first = comparison.first;
  Finding finding{.rule = "difference", .title = "Difference", .message = {}};
  for (size_t i = 0; first && i < sides.size(); ++i)
    finding.calls.push_back({sides[i].whole.call, sides[i].whole.returned, paths[i]});
  if (!first) {
    finding.message = agreement_text(comparison, rtol);
  } else if (first->kind == Reason::Unrelated) {
    finding.message = "No comparison: " + explanation(*first, sides) + ".";
  } else {
    finding.message = "First difference: " + explanation(*first, sides);
    if (first->equal_inputs)
      finding.add("inputs", !*first->equal_inputs ? "not equal"
                            : rtol > 0            ? "equal within the tolerance"
                                                  : "equal");
    if (first->distance)
      finding.add("distance", fmt::format("about {:.2g}, relative", *first->distance));
    add_side(finding, 'a', paths[0], sides[0]);
    add_side(finding, 'b', paths[1], sides[1]);
  }
  if (rtol > 0) add_growth(finding, comparison.growth);
  if (first ? first->kind != Reason::Collective : comparison.ranks_compared == 0) {
    finding.add_heading("");
    finding.add_heading(fmt::format("{} pairs of ops compared; {} ops only in a, {} only in b.",
                                    comparison.pairs, comparison.only_a, comparison.only_b));
  }
  if (!first && comparison.first_healed) {
    const Call& call = sides[0].whole.call;
    finding.add_heading(fmt::format("{} difference(s) healed, the first at {}.", comparison.healed,
                                    location_text(*call.op, call.where)));
  }
  for (const std::string& note : comparison.notes) finding.add_heading("Note: " + note + ".");
  return finding;
}

std::string DiffReport::json() const {
  const std::optional<Difference>& first = comparison.first;
  Json growth = Json::array();
  const size_t jump = largest_jump(comparison.growth);
  for (const Rise& rise : comparison.growth) {
    growth.push_back({{"distance", rise.distance},
                      {"step", rise.step},
                      {"op", rise.op->name.text()},
                      {"module", name_json(rise.site->module)},
                      {"file", name_json(rise.site->file)},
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
