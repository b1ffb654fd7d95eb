#include "report/json.h"

#include <spdlog/fmt/fmt.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/escaping.h"
#include "report/report.h"

namespace simple_trace {
namespace {

Json if_known(bool known, auto value) {
  return known ? Json(value) : Json();
}

// JSON has no words for these, and null means unknown.
Json real_json(double number) {
  if (std::isfinite(number)) return number;
  return std::isnan(number) ? "nan" : number > 0 ? "inf" : "-inf";
}

Json sizes_json(const std::vector<int64_t>& sizes) {
  Json json = Json::array();
  for (const int64_t size : sizes) json.push_back(if_known(size != kUnknownSize, size));
  return json;
}

void add_summary(Json& json, const stats::Summary& summary) {
  const auto statistic = [](double number) {
    return std::isnan(number) ? Json() : real_json(number);
  };
  json["norm"] = statistic(summary.norm);
  json["min"] = statistic(summary.min);
  json["max"] = statistic(summary.max);
  json["mean"] = statistic(summary.mean);
  json["nan"] = summary.nan;
  json["posinf"] = summary.posinf;
  json["neginf"] = summary.neginf;
  if (summary.uncounted) json["uncounted"] = true;
}

Json tensor_json(const TensorInfo& tensor) {
  Json json;
  if (tensor.id != TensorInfo::kUnnumbered) json["id"] = if_known(tensor.id != 0, tensor.id);
  json["dtype"] = tensor.dtype.text();
  json["shape"] = sizes_json(tensor.shape);
  json["device"] = tensor.device.text();
  if (!tensor.strides.empty()) json["strides"] = sizes_json(tensor.strides);
  if (!tensor.form.empty()) json["form"] = tensor.form.text();
  if (!tensor.placements.empty()) json["placements"] = tensor.placements.text();
  if (!tensor.parameter.empty()) json["parameter"] = tensor.parameter.text();
  if (!tensor.role.empty()) json["role"] = tensor.role.text();
  if (const auto& summary = tensor.stats.any_summary())
    add_summary(summary->is_partial ? json["partial"] : json, *summary);
  if (const stats::Box* box = tensor.box()) {
    Json& extents = json["nonfinite_box"] = Json::array();
    for (const auto& [first, last] : *box) extents.push_back({first, last});
  }
  if (tensor.stats.hash) json["hash"] = fmt::format("{:016x}", *tensor.stats.hash);
  return json;
}

Json item_json(const Value& value) {
  switch (value.kind) {
    case Value::Kind::Bool: return value.integer != 0;
    case Value::Kind::Int: return value.integer;
    case Value::Kind::Float: return real_json(value.real);
    case Value::Kind::Word:
    case Value::Kind::String: return value.text;
    case Value::Kind::Tensor: return tensor_json(value.tensor);
    default: return nullptr;
  }
}

// The values, and the name of each.
std::pair<Json, Json> values_json(const Values& values) {
  Json items = Json::array();
  Json names = Json::array();
  for (size_t i = 0; i < values.size(); ++i) {
    const Value& value = values[i];
    names.push_back(name_json(value.name));
    items.push_back(value.kind == Value::Kind::List ? Json::array() : item_json(value));
    if (value.kind != Value::Kind::List) continue;
    for (int64_t item = 0; item < value.integer; ++item)
      items.back().push_back(item_json(values[++i]));
  }
  return {std::move(items), std::move(names)};
}

}  // namespace

Json name_json(Symbol name) {
  return if_known(!name.empty(), name.text());
}

Json call_json(const Call& call, bool returned) {
  const Where& where = call.where;
  const Site& site = *where.site;
  auto [inputs, input_names] = values_json(call.arguments);
  Json json = Json::object();
  json.get_ref<Json::object_t&>().reserve(32);
  json["index"] = call.index;
  json["depth"] = call.depth;
  json["pid"] = call.thread.pid;
  json["tid"] = call.thread.tid;
  json["rank"] = if_known(call.thread.rank != process::kNoRank, call.thread.rank);
  json["step"] = if_known(where.has_step(), where.step);
  json["op"] = call.op->name.text();
  json["kernel"] = call.op->kernel.text();
  json["phase"] = if_known(where.known(), where.phase_name());
  json["module"] = name_json(site.module);
  json["node"] = name_json(where.node);
  json["label"] = name_json(where.label);
  json["file"] = name_json(site.file);
  json["line"] = if_known(site.line != 0, site.line);
  json["caller_file"] = name_json(site.caller_file);
  json["caller_line"] = if_known(site.caller_line != 0, site.caller_line);
  if (const Site& forward = *where.forward; !forward.file.empty()) {
    json["forward_file"] = forward.file.text();
    json["forward_line"] = if_known(forward.line != 0, forward.line);
  }
  if (!call.thread.name.empty()) json["full_index"] = CallId::of(call).text();
  if (!call.group.name.empty()) json["group"] = call.group.name.text();
  json["time_ns"] = call.time_ns;
  json["duration_ns"] = if_known(call.duration_ns != kUntimed, call.duration_ns);
  json["inputs"] = std::move(inputs);
  json["input_names"] = std::move(input_names);
  json["outputs"] = returned ? values_json(call.results).first : Json();
  json["returned"] = returned;
  json["fell_back_to_cpu"] = call.fell_back_to_cpu;
  json["error"] = if_known(call.raised, call.message());
  return json;
}

Json finding_json(const Finding& finding) {
  Json json{{"rule", finding.rule}, {"certain", finding.certain}, {"message", finding.message},
            {"at", nullptr},        {"related", Json::array()},   {"parameters", Json::array()}};
  for (const Symbol name : finding.parameters) json["parameters"].push_back(name.text());
  for (const Finding::Mention& mention : finding.calls) {
    const bool is_first = &mention == &finding.calls.front();
    (is_first ? json["at"] : json["related"].emplace_back()) =
        call_json(mention.call, mention.returned);
  }
  json["report"] = finding_text(finding);
  json.update(finding.extra_json);
  return json;
}

void add_coverage(Json& json, const Coverage& coverage) {
  const std::optional<std::string> incomplete = coverage.incomplete();
  json["incomplete"] = incomplete ? Json(*incomplete) : Json();
  json["not_checked"] = Json::array();
  for (const auto& [rule, reason] : coverage.skips())
    json["not_checked"].push_back({{"rule", rule}, {"reason", reason}});
}

void add_blind_spots(Json& json, const Report& report) {
  add_coverage(json, report.coverage);
  json["no_figures"] = Json::array();
  for (const GapCount& gap : report.gaps) {
    json["no_figures"].push_back({{"device", gap.device.text()},
                                  {"reason", gap.name()},
                                  {"tensors", gap.tensors},
                                  {"first", call_json(gap.first, true)},
                                  {"message", gap_text(gap)}});
  }
  json["missing_ranks"] = report.missing_ranks;
  json["notes"] = report.notes;
}

Json check_json(const Report& report) {
  Json json{{"findings", Json::array()}};
  for (const Finding& finding : report.findings) json["findings"].push_back(finding_json(finding));
  add_blind_spots(json, report);
  return json;
}

std::string json_text(const Json& json) {
  return escaped_json(json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace));
}

std::string call_json_text(const Call& call, bool returned) {
  return json_text(call_json(call, returned));
}

}  // namespace simple_trace
