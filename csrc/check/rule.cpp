#include "check/rule.h"

namespace simple_trace::rules {
namespace {

constexpr size_t kMostNamesListed = 6;

std::string_view name_text(Symbol name) {
  return name.empty() ? "A tensor that is no module's parameter" : name.text();
}

}  // namespace

Finding Rule::named(Finding finding) const {
  finding.rule = context_.name;
  finding.prevents_learning = context_.prevents_learning;
  if (finding.title.empty()) finding.title = context_.name;
  return finding;
}

void Rule::report_symptom(Finding finding) const {
  const std::string_view cause = context_.findings.cause_of_not_learning();
  if (cause.empty() || cause == context_.name) report(std::move(finding));
}

void Rule::report_with_dump(Finding finding) const {
  if (run().dump_store != nullptr && finding.certain) {
    finding.dump = {
        .handle = run().dump_store->keep(finding.calls.front().call, {}),
        .why_no_replay = "the op raises nothing and makes no NaN, so a replay would show no fault"};
  }
  report(std::move(finding));
}

std::string_view RuleInfo::missing_option(const Details& recorded) const {
  const Details& needed = needs.details;
  if (needed.stats.summary && !recorded.stats.summary) return "norms";
  if (needed.stats.hash && !recorded.stats.hash) return "hashes";
  if (needed.shapes && !recorded.shapes) return "shapes";
  if (needed.timing && !recorded.timing) return "timing";
  if (needed.where && !recorded.where && without_where.empty()) return "where";
  if (needed.memory && !recorded.memory) return "memory";
  return needed.training && !recorded.training ? "gradients and updates" : "";
}

std::string recorded_without(std::string_view option) {
  return fmt::format("the recording has no {}: record with SIMPLE_TRACE=check,output=run.trace",
                     option);
}

std::string moments_text(const stats::Moments& moments) {
  return fmt::format("a mean of {:.3g} and a deviation of {:.3g}", moments.mean, moments.deviation);
}

Finding finding_at(bool certain, std::string message, const Call& at) {
  Finding finding{.message = std::move(message), .certain = certain, .calls = {{at}}};
  add_location(finding, at);
  return finding;
}

void add_related(Finding& finding, std::string_view name, const Call& call) {
  if (call.op == nullptr) return;
  finding.calls.push_back({call});
  add_sources(finding, name, *call.where.site);
}

void add_model_call(Finding& finding, const TrainingEvent& model_call) {
  const Site& own = *finding.calls.front().call.where.site;
  const Site& caller = *model_call.at.where.site;
  if (caller.caller_file != own.caller_file || caller.caller_line != own.caller_line)
    add_related(finding, "called", model_call.at);
}

void add_parameters(Finding& finding, std::span<const Symbol> names) {
  for (const Symbol name : names) finding.add_parameter(name);
  if (names.size() < 2) return;
  const size_t listed = std::min(finding.parameters.size(), kMostNamesListed);
  for (size_t i = 0; i < listed; ++i)
    finding.add(i == 0 ? "affects" : "", finding.parameters[i].text());
  if (listed > 0 && names.size() > listed)
    finding.add("", fmt::format("and {} more", names.size() - listed));
}

std::string parameters_then(std::span<const Symbol> names, std::string_view one,
                            std::string_view many) {
  if (names.size() == 1) return fmt::format("{} {}", name_text(names.front()), one);
  return fmt::format("{} and {} more {}{} {}", name_text(names.front()), names.size() - 1,
                     names.front().empty() ? "tensor" : "parameter", names.size() == 2 ? "" : "s",
                     many);
}

}  // namespace simple_trace::rules
