#include "rules/nan/report.h"

#include <spdlog/fmt/fmt.h>

#include "report/json.h"
#include "report/report.h"
#include "report/value_text.h"

namespace simple_trace::rules::nan {
namespace {

constexpr std::string_view kKindNames[] = {"computed", "input", "received", "uninitialised",
                                           "deliberate"};

std::string_view kind_name(const Origin& origin) {
  return kKindNames[static_cast<size_t>(origin.kind)];
}

std::string heading(const Origin& origin) {
  const bool has_inf = origin.tensor_text.find("inf") != std::string::npos;
  const std::string_view what = has_inf && !origin.has_nan() ? "Inf" : "NaN";
  const std::string op = op_title(origin.call, origin.outermost);
  if (origin.lies_before_start()) {
    return fmt::format("{} whose origin lies before the start of the recording, first seen in {}",
                       what, op);
  }
  if (origin.may_be_forgotten || origin.may_be_from_sparse)
    return fmt::format("{} of unknown origin was found by {}", what, op);
  if (origin.written_after) {
    return fmt::format("{} was written by code outside the dispatcher, between {} and {}", what,
                       op_title(*origin.written_after), op);
  }
  switch (origin.kind) {
    case Origin::Kind::Input:
      return fmt::format("{} was already in the data passed to {}", what, op);
    case Origin::Kind::Received:
      return fmt::format("{} came from another rank through {}", what, op);
    case Origin::Kind::Uninitialised:
      return fmt::format("{} came from uninitialised memory, allocated by {}", what, op);
    case Origin::Kind::Deliberate: return fmt::format("{} was put in by {}", what, op);
    default: return fmt::format("{} was made by {}", what, op);
  }
}

std::string cause_of(const Origin& origin) {
  if (origin.lies_before_start())
    return "unknown: raise keep, or add the option nan to catch it live";
  if (origin.may_be_forgotten)
    return "unknown: the program has more tensors than the search can follow at once";
  if (origin.may_be_from_sparse)
    return "unknown: it may have been in a sparse input, which is read only if it is coalesced";
  if (const auto& replay = origin.replay) {
    return fmt::format(
        "no traced op made it, but a graph was replayed before: {}; run without graphs to see "
        "inside it",
        location_text(*replay->op, replay->where));
  }
  if (origin.written_after) {
    return fmt::format("an extension's kernel, numpy or an untraced op wrote to the tensor{}",
                       origin.ambiguous ? ", and may have left part of it uninitialised" : "");
  }
  switch (origin.kind) {
    case Origin::Kind::Input:
      return "no traced op made it: look at how this data was loaded or prepared";
    case Origin::Kind::Received:
      return "see the other ranks' reports, or run simple-trace nan on their recordings' folder";
    case Origin::Kind::Uninitialised:
      if (origin.is_past_last_offset) return origin.cause;
      return origin.ambiguous ? "no op wrote to the memory before it was read, though code outside "
                                "the dispatcher may have"
                              : "the memory was read before anything was written to it";
    default: return origin.cause;
  }
}

std::string growth_text(const std::vector<StepNorm>& growth) {
  if (growth.empty()) return "";
  std::string text =
      fmt::format("its norm in steps {} to {}:", growth.front().step, growth.back().step);
  for (const StepNorm& step : growth) text += fmt::format(" {:.3g}", step.norm);
  return text;
}

Json origin_json(const Origin& origin) {
  const std::string cause = cause_of(origin);
  Json growth = Json::array();
  for (const StepNorm& step : origin.growth)
    growth.push_back({{"step", step.step}, {"norm", step.norm}});
  return {{"origin", call_json(*origin.whole_call, true)},
          {"called_through", origin.outermost ? Json(origin.outermost->op->name.text()) : Json()},
          {"kind", kind_name(origin)},
          {"cause", cause.empty() ? Json() : Json(cause)},
          {"written_after", origin.written_after ? call_json(*origin.written_after, true) : Json()},
          {"before_start", origin.lies_before_start()},
          {"growth", std::move(growth)}};
}

void add_other_origins(Finding& finding, const TaintPath& path) {
  const Origin& origin = *path.origin;
  const Site* last = origin.call.where.site;
  for (const Taint& mask : origin.masks) {
    const Site& site = *mask->origin->call.where.site;
    const bool has_same_caller =
        site.caller_file == last->caller_file && site.caller_line == last->caller_line;
    (has_same_caller ? add_source : add_sources)(finding, "mask", site);
    finding.calls.push_back({mask->origin->call});
    last = &site;
  }
  for (const Share& share : path.is_in_doubt ? path.shares : std::vector<Share>()) {
    const Origin& other = *share.taint->origin;
    if (&other == &origin || other.is_ignored) continue;
    finding.add("or", location_text(*other.call.op, other.call.where) +
                          ", whose values the statistics cannot tell from these");
    finding.calls.push_back({*other.whole_call});
  }
}

std::string_view doubt_about(const Harm& harm) {
  switch (harm.doubt) {
    case Doubt::None: break;
    case Doubt::Tested: return "the program tests for such values, and goes on";
    case Doubt::Dropped: return "the program also gets finite results from it, so may expect it";
    case Doubt::Trial: return "an optimizer outside torch may have tried that point and left it";
    case Doubt::UndefinedMetric:
      return harm.path->origin->is_metric
                 ? "a correct program may compute a metric that is undefined, and leave it out"
                 : "it may be a metric that is undefined on the rank that sent it";
    case Doubt::OwnData: return "it has only been copied, and may mark data that is missing";
    case Doubt::Unwritten: return "the program may ignore that part, or fill it through numpy";
    case Doubt::Placeholder:
      return "a correct program may mark a parameter as not yet loaded in this way";
    case Doubt::Limit: return "a correct program may keep an exact limit, such as log(0)";
    case Doubt::Threshold: return "a correct program may expect that result, or mask it later";
    case Doubt::UnusedResult:
      return "the program may have read it through a pointer, or not at all";
    case Doubt::HighLossScale: return "the scale may still be too high";
  }
  return "";
}

uint64_t times_at(Harmless sites) {
  uint64_t times = 0;
  for (const NanSearch::OriginSite* site : sites) times += site->times;
  return times;
}

std::string harmless_text(Harmless sites, bool all) {
  if (sites.empty()) return "";
  std::string text = fmt::format("Judged harmless: {} origins at {} places{}\n", times_at(sites),
                                 sites.size(), all ? ":" : "; --all lists them.");
  for (const NanSearch::OriginSite* site : all ? sites : Harmless()) {
    const Origin& origin = site->first;
    text += fmt::format("{:>8}  {:<14}{}{}{}\n", site->times, kind_name(origin),
                        escaped(location_text(*origin.call.op, origin.call.where)),
                        origin.cause.empty() ? "" : ": ", escaped(origin.cause));
  }
  return text;
}

}  // namespace

Finding finding_for(const Harm& harm) {
  const TaintPath& path = *harm.path;
  const Origin& origin = *path.origin;
  Call call = *origin.whole_call;
  call.where = call.where.seen_from(harm.at.where);
  Finding finding{.title = "Origin",
                  .message = heading(origin),
                  .certain = harm.is_certain(),
                  .calls = {{call, true, origin.recording}},
                  .grade = harm.reaches_loss ? Finding::Grade::ReachesLoss
                           : harm.is_read    ? Finding::Grade::OnlyRead
                                             : Finding::Grade::Ordinary,
                  .is_repeat = harm.is_repeat};
  finding.add_parameter(harm.parameter);
  finding.add("cause", cause_of(origin));
  if (const auto& before = origin.written_after) add_source(finding, "after", *before->where.site);
  if (origin.is_in_worker)
    finding.add("worker",
                fmt::format("process {}, which handed the values to its parent", call.thread.pid));
  add_location(finding, call);
  if (origin.kind == Origin::Kind::Computed) add_inputs(finding, call);
  if (origin.arrived && !origin.arrived->parameter.empty()) {
    finding.add("tensor", parameter_text(*origin.arrived));
    finding.add_parameter(origin.arrived->parameter);
  }
  finding.add(origin.kind == Origin::Kind::Computed ? "result" : "values", origin.tensor_text);
  finding.add("growth", growth_text(origin.growth));
  add_other_origins(finding, path);
  for (size_t i = 0; i < path.hops.size(); ++i) {
    if (i == TaintPath::kFirstHops && path.hops_left_out > 0)
      finding.add("", fmt::format("... {} more lines ...", path.hops_left_out));
    finding.add(i == 0 ? "then" : "", location_text(*path.hops[i].op, path.hops[i].where));
  }
  finding.extra_json = origin_json(origin);
  finding.extra_json["origin"] = call_json(call, true);
  if (harm.what.empty()) return finding;
  const Call& at = harm.at;
  finding.add("harm", fmt::format("it {}{}{}", harm.what, harm.parameter.empty() ? "" : ", ",
                                  harm.parameter.text()));
  const bool elsewhere = at.thread.rank != origin.call.thread.rank;
  finding.add("", fmt::format("{}{}{}", elsewhere ? fmt::format("rank {}, ", at.thread.rank) : "",
                              step_text(at.where.seen_from(at.where), "", ": "),
                              location_text(*at.op, at.where)));
  finding.add("", doubt_about(harm));
  finding.calls.push_back({at, !at.raised});
  finding.extra_json["harm"] = harm.what;
  finding.extra_json["harm_at"] = call_json(at, !at.raised);
  return finding;
}

void complete_report(Report& report, Harmless sites, bool all) {
  report.appendix = harmless_text(sites, all);
  Json& json = report.extra_json;
  json["harmless_count"] = times_at(sites);
  if (all) json["harmless"] = Json::array();
  for (const NanSearch::OriginSite* site : all ? sites : Harmless()) {
    json["harmless"].push_back(origin_json(site->first));
    json["harmless"].back()["times"] = site->times;
  }
}

}  // namespace simple_trace::rules::nan
