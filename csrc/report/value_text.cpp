#include "report/value_text.h"

#include <spdlog/fmt/fmt.h>

#include <charconv>
#include <cmath>
#include <iterator>
#include <utility>

namespace simple_trace {
namespace {

template <class... Format>
void append_number(std::string& out, auto number, Format... format) {
  char digits[32];
  out.append(digits, std::to_chars(digits, std::end(digits), number, format...).ptr);
}

void append_dtype(std::string& out, std::string_view dtype) {
  constexpr std::pair<std::string_view, std::string_view> kShort[] = {
      {"float", "f"}, {"int", "i"}, {"bfloat", "bf"}, {"uint", "u"}, {"complex", "c"}};
  for (const auto& [word, letters] : kShort) {
    if (dtype.starts_with(word)) {
      out += letters;
      dtype.remove_prefix(word.size());
      break;
    }
  }
  append_escaped(out, dtype);
}

void append_sizes(std::string& out, const std::vector<int64_t>& sizes) {
  out += '[';
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (i > 0) out += ',';
    if (sizes[i] == kUnknownSize) {
      out += '?';
    } else {
      append_number(out, sizes[i]);
    }
  }
  out += ']';
}

// It is written as a Python index, so a range ends one past its last index.
void append_box(std::string& out, const stats::Box& box, const std::vector<int64_t>& shape) {
  for (size_t d = 0; d < box.size(); ++d) {
    const auto [first, last] = box[d];
    out += d == 0 ? " in [" : ", ";
    const bool is_whole = first == 0 && last + 1 == shape[d];
    if (!is_whole) append_number(out, first);
    if (is_whole || first != last) out += ':';
    if (!is_whole && first != last) append_number(out, last + 1);
  }
  if (!box.empty()) out += ']';
}

void append_real(std::string& out, double number) {
  const size_t start = out.size();
  append_number(out, std::isnan(number) ? std::abs(number) : number);
  if (out.find_first_not_of("-0123456789", start) == std::string::npos) out += ".0";
}

}  // namespace

void append_item(std::string& out, const Value& value, stats::Wanted shown) {
  switch (value.kind) {
    case Value::Kind::Bool: out += value.integer != 0 ? "True" : "False"; break;
    case Value::Kind::Int: append_number(out, value.integer); break;
    case Value::Kind::Float: append_real(out, value.real); break;
    case Value::Kind::Word: append_escaped(out, value.text); break;
    case Value::Kind::Tensor: append_tensor(out, value.tensor, shown); break;
    case Value::Kind::String:
      out += '"';
      append_escaped(out, value.text);
      out += '"';
      break;
    default: out += "None";
  }
}

void append_finite_stats(std::string& out, const TensorInfo& tensor) {
  const auto& summary = tensor.stats.any_summary();
  if (!summary) return;
  const auto statistic = [&](std::string_view label, double number) {
    if (std::isnan(number)) return;  // no finite value to take it from
    out += label;
    append_number(out, number, std::chars_format::general, 5);
  };
  if (summary->is_partial) out += " partial:";
  statistic(" norm=", summary->norm);
  statistic(" min=", summary->min);
  statistic(" max=", summary->max);
  statistic(" mean=", summary->mean);
}

void append_non_finite(std::string& out, const TensorInfo& tensor) {
  const auto& summary = tensor.stats.any_summary();
  if (!summary) return;
  const auto count = [&](std::string_view label, int64_t number) {
    if (number == 0) return;
    out.append(label).append(summary->uncounted ? ">=" : "=");
    append_number(out, number);
  };
  count(" nan", summary->nan);
  count(" +inf", summary->posinf);
  count(" -inf", summary->neginf);
}

void append_hash(std::string& out, const TensorInfo& tensor) {
  if (tensor.stats.hash)
    fmt::format_to(std::back_inserter(out), " hash={:016x}", *tensor.stats.hash);
}

void append_tensor(std::string& out, const TensorInfo& tensor, stats::Wanted shown) {
  append_dtype(out, tensor.dtype.text());
  append_sizes(out, tensor.shape);
  out += '@';
  append_escaped(out, tensor.device.text());
  if (!tensor.form.empty()) {
    out += ' ';
    append_escaped(out, tensor.form.text());
  }
  if (!tensor.strides.empty()) {
    out += " strides=";
    append_sizes(out, tensor.strides);
  }
  if (shown.summary) {
    append_finite_stats(out, tensor);
    append_non_finite(out, tensor);
    if (const stats::Box* box = tensor.box()) append_box(out, *box, tensor.shape);
  }
  if (shown.hash) append_hash(out, tensor);
}

void append_values(std::string& out, const Values& values, stats::Wanted shown) {
  for (size_t i = 0; i < values.size(); ++i) {
    const Value& value = values[i];
    if (i > 0) out += ", ";
    if (!value.name.empty() && value.kind != Value::Kind::Tensor) {
      append_escaped(out, value.name.text());
      out += '=';
    }
    if (value.kind != Value::Kind::List) {
      append_item(out, value, shown);
      continue;
    }
    out += '[';
    for (int64_t item = 0; item < value.integer; ++item) {
      if (item > 0) out += ", ";
      append_item(out, values[++i], shown);
    }
    out += ']';
  }
}

void append_where(std::string& out, const Where& where) {
  const auto field = [&](std::string_view name, std::string_view text) {
    if (text.empty()) return;
    out += name;
    append_escaped(out, text);
  };
  const Site& site = *where.site;
  if (where.has_step()) {
    out += "step=";
    append_number(out, where.step);
    out += ' ';
  }
  field("phase=", where.phase_name());
  field(" module=", site.module.text());
  field(" node=", where.node.text());
  field(" label=", where.label.text());
  field(" at=", source_line(site.file, site.line));
  if (site.caller_file != site.file || site.caller_line != site.line) {
    field(" caller=", source_line(site.caller_file, site.caller_line));
  }
  field(" forward=", source_line(where.forward->file, where.forward->line));
}

std::string values_text(const Values& values) {
  std::string text;
  append_values(text, values, {.summary = true, .hash = true});
  return text;
}

std::string dtype_text(const TensorInfo& tensor) {
  std::string text;
  append_dtype(text, tensor.dtype.text());
  return text;
}

std::string shape_text(const TensorInfo& tensor) {
  std::string text;
  append_sizes(text, tensor.shape);
  return text;
}

std::string lines_text(const Site& site) {
  const bool has_caller = !site.caller_file.empty() && site.caller_file != site.file;
  // The folder of installed packages would take up most of each row of a table.
  constexpr std::string_view kPackages = "-packages/";
  const std::string line = source_line(site.file, site.line);
  const size_t packages = line.rfind(kPackages);
  return line.substr(packages != std::string::npos ? packages + kPackages.size() : 0) +
         (has_caller ? ", from " + source_line(site.caller_file, site.caller_line) : "");
}

std::string bytes_text(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double size = static_cast<double>(bytes) / 1024;
  std::string_view units = "KMGT";
  for (; size >= 1024 && units.size() > 1; units.remove_prefix(1)) size /= 1024;
  return fmt::format("{:.1f} {}B", size, units.front());
}

std::string where_text(const Where& where) {
  std::string text;
  if (where.known()) append_where(text, where);
  return text;
}

std::string source_line(Symbol file, int line) {
  return std::string(file.text()) + (file.empty() || line == 0 ? "" : ":" + std::to_string(line));
}

std::string duration_text(int64_t nanoseconds) {
  const auto time = static_cast<double>(nanoseconds);
  const auto [scaled, unit] = time < 1e6   ? std::pair{time / 1e3, "us"}
                              : time < 1e9 ? std::pair{time / 1e6, "ms"}
                                           : std::pair{time / 1e9, "s"};
  return fmt::format("{:.2f}{}", scaled, unit);
}

}  // namespace simple_trace
