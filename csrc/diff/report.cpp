#include "diff/report.h"

#include <spdlog/fmt/fmt.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "diff/explanation.h"
#include "report/json.h"
#include "report/report.h"
#include "report/value_text.h"

namespace simple_trace::diff {
namespace {

constexpr size_t kMaxRisesShown = 12;
constexpr size_t kMaxResultsLength = 400;

// In the order of Omission.
constexpr NameAndText kOmissions[] = {{"no_counterpart", "with no counterpart in the other run"},
                                      {"no_values", "with no recorded values to compare"},
                                      {"nan", "whose results are NaN"},
                                      {"uninitialised", "on uninitialised memory"},
                                      {"too_many_rows", "with too many rows"}};
static_assert(std::size(kOmissions) == static_cast<size_t>(Omission::kCount));

std::string producer_text(const Producer& producer) {
  return fmt::format("#{}{}: {}", producer.id.text(), step_text(producer.where(), " in "),
                     location_text(*producer.op, producer.where()));
}

std::string name_of(const Difference::Parameter& parameter) {
  TensorInfo named;
  std::tie(named.parameter, named.role) = std::tie(parameter.name, parameter.role);
  return parameter_text(named);
}

void add_origins(Finding& finding, const Difference& difference) {
  if (const auto& parameter = difference.parameter) {
    finding.add("tensor", name_of(*parameter));
    finding.add_parameter(parameter->name);
    const bool is_written_here =
        parameter->writers[0].id == difference.a && parameter->writers[1].id == difference.b;
    for (size_t side = 0; side < 2 && !is_written_here; ++side) {
      const Producer& writer = parameter->writers[side];
      finding.add(side == 0 ? "written" : "",
                  fmt::format("in {}, {}", "ab"[side],
                              writer.op != nullptr ? "last by " + producer_text(writer)
                                                   : "by no traced op"));
    }
  }
  for (size_t side = 0; difference.makers && side < 2; ++side) {
    const Producer& maker = (*difference.makers)[side];
    if (maker.op == nullptr) continue;
    finding.add(side == 0 ? "made" : "",
                fmt::format("in {}, by {}", "ab"[side], producer_text(maker)));
  }
  if (const auto& agreement = difference.last_agreement)
    finding.add("agreed", fmt::format("in {}, up to {}", "ab"[agreement->first],
                                      producer_text(agreement->second)));
  if (const auto& indices = difference.indices) {
    const auto& [side, producer, min, max] = *indices;
    const std::string integers = min == max ? fmt::format("the integer {}", min)
                                            : fmt::format("integers from {} to {}", min, max);
    finding.add("from",
                fmt::format("in {}, it is computed from {}{}", "ab"[side], integers,
                            producer.op != nullptr ? ", made by " + producer_text(producer) : ""));
  }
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

// `at=` can ask for a call on another thread than the main one only by that thread's name.
void add_dump_commands(Finding& finding, Sides sides,
                       std::span<const std::filesystem::path> paths) {
  for (const recording::Excerpt& side : sides) {
    const ThreadId& thread = side.whole.call.thread;
    if (thread.tid != thread.pid && thread.name.empty()) return;
  }
  finding.add_heading("");
  finding.add_heading("To save the tensors of both calls, run the two programs again:");
  for (size_t side = 0; side < sides.size(); ++side) {
    const Call& call = sides[side].whole.call;
    const int rank = call.thread.rank;
    finding.add_heading(fmt::format(
        "  SIMPLE_TRACE=dump=dumps/{},at={}{} <the command that made {}>", "ab"[side],
        CallId::of(call).text(), rank != process::kNoRank ? fmt::format(",rank={}", rank) : "",
        paths[side].native()));
  }
}

void add_growth(Finding& finding, const std::vector<Rise>& growth) {
  if (growth.empty()) return;
  const size_t stride = (growth.size() + kMaxRisesShown - 1) / kMaxRisesShown;
  finding.add_heading("");
  finding.add_heading("How the relative distance grows (estimated, to about 20%):");
  for (size_t i = 0; i < growth.size(); ++i) {
    if (i % stride != 0 && i + 1 != growth.size()) continue;
    const Rise& rise = growth[i];
    finding.add(fmt::format("{:.2g}", rise.distance),
                fmt::format("{}{}", step_text(rise.call.where(), "", ": "),
                            location_text(*rise.call.op, rise.call.where())));
  }
}

void add_modules(Finding& finding, const std::vector<ModuleDistance>& modules, double rtol) {
  finding.add_heading("");
  if (modules.empty())
    return finding.add_heading("No module computed anything that could be compared.");
  finding.add_heading(
      fmt::format("The relative distance of each module's output{}, in order of execution:",
                  modules[0].step ? fmt::format(" in step {}", *modules[0].step) : ""));
  bool is_beyond = false;
  for (const ModuleDistance& row : modules) {
    const bool is_first_beyond = row.distance > rtol && !std::exchange(is_beyond, true);
    finding.add(
        row.distance ? fmt::format("{:.2g}", *row.distance) : "-",
        fmt::format(
            "{}{}{}", row.module.text(),
            row.other_module.empty() ? "" : fmt::format(" (b: {})", row.other_module.text()),
            is_first_beyond ? "  <- the first that differs" : ""));
  }
}

void add_counts(Finding& finding, const Comparison& comparison) {
  finding.add_heading("");
  finding.add_heading(
      comparison.by_rows
          ? fmt::format("The rows of {} ops were looked for in the other run.", comparison.pairs)
          : fmt::format("{} pairs of ops compared; {} ops only in a, {} only in b.",
                        comparison.pairs, comparison.only_a, comparison.only_b));
  std::string reasons;
  for (size_t i = 0; i < std::size(kOmissions); ++i) {
    if (const uint64_t ops = comparison.not_compared[i]; ops > 0)
      reasons += fmt::format("{}{} op{} {}", reasons.empty() ? "" : "; ", ops, ops == 1 ? "" : "s",
                             kOmissions[i].text);
  }
  finding.add_heading(fmt::format("Ops not compared: {}.", reasons.empty() ? "none" : reasons));
}

std::string_view outcome_text(const Comparison& comparison) {
  if (!comparison.final_results_differ) return "no final results could be compared";
  return *comparison.final_results_differ
             ? "the final results differ"
             : "the final results agree, but they are no proof that the difference is gone";
}

std::string agreement_text(const Comparison& comparison) {
  const std::optional<std::string> incomplete = comparison.account().incomplete();
  if (comparison.ranks_compared > 0) {
    return fmt::format("{} {} ranks agree on their collectives. Their values were not compared.",
                       incomplete ? *incomplete + " As far as they were read, the" : "The",
                       comparison.ranks_compared);
  }
  const std::string_view scope =
      comparison.evidence == Evidence::Hashes      ? ""
      : comparison.evidence == Evidence::Sketches  ? " in the statistics of the results"
      : comparison.evidence == Evidence::Summaries ? " in the extremes of the results"
                                                   : " in structure; values were not recorded";
  return fmt::format(
      "{}{}{}.", incomplete ? *incomplete + " The rest agrees" : "No difference", scope,
      comparison.tolerance.rtol == 0
          ? ""
          : fmt::format(" {} a relative distance of {}", incomplete ? "within" : "beyond",
                        comparison.tolerance.rtol));
}

Json optional_json(const auto& value) {
  return value ? Json(*value) : Json();
}

Json producer_json(const Producer& producer) {
  return {{"index", producer.id.index},
          {"step", producer.where().has_step() ? Json(producer.step) : Json()},
          {"op", producer.op->name.text()},
          {"module", name_json(producer.site->module)},
          {"file", name_json(producer.site->file)},
          {"line", producer.site->line == 0 ? Json() : Json(producer.site->line)}};
}

Json difference_json(const Difference& difference, Sides sides) {
  Json json;
  for (size_t i = 0; i < 2; ++i)
    json[i == 0 ? "a" : "b"] = call_json(sides[i].whole.call, sides[i].whole.returned);
  json["kind"] = kind_name(difference.kind);
  json["explanation"] = explanation(difference, sides);
  json["equal_inputs"] = optional_json(difference.equal_inputs);
  json["distance"] = optional_json(difference.distance);
  json["permuted"] = difference.permuted;
  json["parameter"] = difference.parameter ? name_json(difference.parameter->name) : Json();
  json["last_written_by"] = Json();
  for (size_t side = 0; difference.parameter && side < 2; ++side) {
    const Producer& writer = difference.parameter->writers[side];
    json["last_written_by"].push_back(writer.op != nullptr ? producer_json(writer) : Json());
  }
  for (const recording::Excerpt& side : sides)
    json["called_through"].push_back(side.outermost ? name_json(side.outermost->op->name) : Json());
  return json;
}

}  // namespace

DiffReport::DiffReport(Comparison found, const std::filesystem::path& a,
                       const std::filesystem::path& b)
    : comparison(std::move(found)), paths{a, b} {
  if (!comparison.first) return;
  sides.push_back(recording::read_excerpt(a, comparison.first->a));
  sides.push_back(recording::read_excerpt(b, comparison.first->b));
}

Finding DiffReport::finding(bool by_module) const {
  const double rtol = comparison.tolerance.rtol;
  const std::optional<Difference>& first = comparison.first;
  Finding finding{.rule = "difference", .title = "Difference", .message = {}};
  for (size_t i = 0; i < sides.size(); ++i)
    finding.calls.push_back({sides[i].whole.call, sides[i].whole.returned, paths[i]});
  if (!first) {
    finding.message = agreement_text(comparison);
  } else if (first->kind == DiffKind::Unrelated) {
    finding.message = "No comparison: " + explanation(*first, sides) + ".";
  } else {
    finding.message = "First difference: " + explanation(*first, sides);
    if (first->equal_inputs)
      finding.add("inputs", !*first->equal_inputs ? "not equal"
                            : rtol > 0            ? "equal within the tolerance"
                                                  : "equal");
    if (first->distance)
      finding.add("distance", fmt::format("about {:.2g}, relative", *first->distance));
    add_origins(finding, *first);
    if (first->kind != DiffKind::Collective)
      finding.add("outcome", std::string(outcome_text(comparison)));
    add_side(finding, 'a', paths[0], sides[0]);
    add_side(finding, 'b', paths[1], sides[1]);
    add_dump_commands(finding, sides, paths);
  }
  if (by_module) {
    add_modules(finding, comparison.modules, rtol);
  } else if (rtol > 0) {
    add_growth(finding, comparison.growth);
  }
  if (first ? first->kind != DiffKind::Collective : comparison.ranks_compared == 0)
    add_counts(finding, comparison);
  if (const auto& healed = comparison.first_healed;
      healed && (!first || healed->serial < first->serial))
    finding.add_heading(fmt::format("{} difference(s) healed, the first at {}.", comparison.healed,
                                    producer_text(healed->pair)));
  if (const auto incomplete = comparison.coverage.incomplete(); incomplete && first)
    finding.add_heading(*incomplete);
  for (std::string& line : unchecked_lines(comparison.coverage))
    finding.add_heading(std::move(line));
  for (const std::string& note : comparison.notes) finding.add_heading("Note: " + note + ".");
  return finding;
}

nlohmann::ordered_json DiffReport::modules_json() const {
  Json rows = Json::array();
  for (const ModuleDistance& row : comparison.modules) {
    rows.push_back({{"module", row.module.text()},
                    {"module_in_b", name_json(row.other_module)},
                    {"step", optional_json(row.step)},
                    {"distance", optional_json(row.distance)}});
  }
  return rows;
}

std::string DiffReport::json(bool by_module) const {
  const std::optional<Difference>& first = comparison.first;
  Json growth = Json::array();
  for (const Rise& rise : comparison.growth) {
    Json entry{{"distance", rise.distance}};
    entry.update(producer_json(rise.call));
    growth.push_back(std::move(entry));
  }
  Json not_compared = Json::object();
  for (size_t i = 0; i < std::size(kOmissions); ++i) {
    if (comparison.not_compared[i] > 0)
      not_compared[kOmissions[i].name] = comparison.not_compared[i];
  }
  Json json{{"first_difference", first ? difference_json(*first, sides) : Json()},
            {"final_results_differ", optional_json(comparison.final_results_differ)},
            {"rtol", comparison.tolerance.rtol},
            {"pairs", comparison.pairs},
            {"only_in_a", comparison.only_a},
            {"only_in_b", comparison.only_b},
            {"not_compared", std::move(not_compared)},
            {"healed", comparison.healed},
            {"growth", std::move(growth)},
            {"notes", comparison.notes}};
  add_coverage(json, comparison.account());
  if (by_module) json["modules"] = modules_json();
  return json_text(json) + '\n';
}

}  // namespace simple_trace::diff
