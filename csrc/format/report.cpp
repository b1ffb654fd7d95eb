#include "format/report.h"

#include <spdlog/fmt/fmt.h>

#include <filesystem>
#include <fstream>

#include "base/text.h"
#include "format/value_text.h"

namespace simple_trace {
namespace {

constexpr size_t kMaxTensorLines = 6;
constexpr size_t kMaxFusedLines = 5;
constexpr size_t kMaxQuotedLength = 160;
constexpr uintmax_t kMaxSourceSize = 16 << 20;

std::string text_of_line(Symbol file, int number) {
  // A recording may name any file, such as a pipe, which has no size.
  std::error_code error;
  if (std::filesystem::file_size(file.text(), error) > kMaxSourceSize || error) return "";
  std::ifstream source{std::string(file.text())};
  std::string line;
  while (number > 0 && std::getline(source, line)) --number;
  return number == 0 ? std::string(prefix(trimmed(line), kMaxQuotedLength)) : "";
}

// A fused kernel's last arguments are its ops, and then its source lines as "file:line".
std::string fused_fields(const Call& call) {
  std::string ops;
  std::string lines;
  std::string_view list;
  size_t count = 0;
  for (const Value& value : call.arguments) {
    if (value.kind == Value::Kind::List) list = value.name.text();
    if (value.kind != Value::Kind::String) continue;
    if (list == "ops") ops += (ops.empty() ? "" : ", ") + value.text;
    if (list != "lines" || ++count > kMaxFusedLines) continue;
    const size_t colon = value.text.rfind(':');
    lines +=
        source_fields(count == 1 ? "lines" : "", Symbol(value.text.substr(0, colon)),
                      static_cast<int>(parse_integer(value.text.substr(colon + 1)).value_or(0)));
  }
  if (count > kMaxFusedLines)
    lines += report_field("", fmt::format("and {} more", count - kMaxFusedLines));
  return report_field("fused", ops) + lines;
}

}  // namespace

std::string op_title(const Call& call, const std::optional<Call>& outermost) {
  const auto title = [](const Call& one) {
    return fmt::format("{} (#{})", escaped(one.op->name.text()), one.index);
  };
  return outermost ? title(call) + ", called through " + title(*outermost) : title(call);
}

std::string location_text(const Op& op, const Where& where) {
  const Site& site = *where.site;
  std::string text(op.name.text());
  if (where.known() && where.phase != Phase::Forward)
    text += fmt::format(" ({})", where.phase_name());
  if (!site.module.empty()) text += fmt::format(" in {}", site.module.text());
  if (!site.file.empty()) {
    text += fmt::format(" at {}:{}", std::filesystem::path(site.file.text()).filename().native(),
                        site.line);
  }
  return text;
}

std::string gap_text(const GapCount& gap) {
  const bool is_one = gap.tensors == 1;
  return escaped(fmt::format("{} tensor{} on {} {} no figures: {}. The first is at #{}, {}",
                             gap.tensors, is_one ? "" : "s", gap.device.text(),
                             is_one ? "has" : "have", gap.reason(), gap.first.index,
                             location_text(*gap.first.op, gap.first.where)));
}

std::string report_field(std::string_view name, std::string_view text) {
  return text.empty() ? "" : fmt::format("  {:<8} {}\n", name, escaped(text));
}

std::string source_fields(std::string_view name, Symbol file, int line) {
  return report_field(name, source_line(file, line)) + report_field("", text_of_line(file, line));
}

std::string location_fields(const Call& call) {
  const Where& where = call.where;
  const Site& site = *where.site;
  std::string fields;
  if (call.thread.rank != process::kNoRank)
    fields += report_field("rank", std::to_string(call.thread.rank));
  if (!where.known()) return fields;
  fields += report_field("when", fmt::format("step {}, {}{}{}", where.step, where.phase_name(),
                                             where.node.empty() ? "" : ", in ", where.node.text()));
  fields += report_field("module", site.module.text());
  if (const std::string fused = call.op->is_fused_kernel() ? fused_fields(call) : "";
      !fused.empty())
    return fields + fused;
  fields += source_fields(where.node.empty() ? "line" : "forward", site.file, site.line);
  if (site.caller_file != site.file || site.caller_line != site.line) {
    fields += source_fields("caller", site.caller_file, site.caller_line);
  }
  return fields;
}

std::string input_fields(const Call& call) {
  std::string fields;
  Values others;
  size_t tensors = 0;
  const Values& arguments = call.arguments;
  for (size_t i = 0; i < arguments.size();) {
    const Value& head = arguments[i];
    const size_t end = i + 1 + (head.kind == Value::Kind::List ? head.integer : 0);
    const size_t tensors_before = tensors;
    for (size_t item = i; item < end; ++item) {
      const bool only_written = arguments[item].tensor.written && call.op->is_fused_kernel();
      if (arguments[item].kind != Value::Kind::Tensor || only_written ||
          ++tensors > kMaxTensorLines)
        continue;
      std::string text = fmt::format("{}: ", head.name.text());
      append_tensor(text, arguments[item].tensor, {.summary = true});
      fields += report_field(tensors == 1 ? "inputs" : "", text);
    }
    for (; i < end; ++i) {
      if (tensors == tensors_before && !call.op->is_fused_kernel())
        others.add(Value::Kind::None) = arguments[i];
    }
  }
  if (tensors > kMaxTensorLines)
    fields += report_field("", fmt::format("and {} more tensors", tensors - kMaxTensorLines));
  return fields +
         report_field(tensors == 0 ? "inputs" : "", prefix(values_text(others), kMaxQuotedLength));
}

}  // namespace simple_trace
