#include "tree/op_line.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "report/headings.h"
#include "report/value_text.h"

namespace simple_trace::tree {
namespace {

using enum Token::Kind;

// Arguments that nearly always have these values, and say nothing then.
constexpr std::string_view kUsualArguments[] = {"alpha=1",
                                                "beta=1",
                                                "ceil_mode=False",
                                                "copy=False",
                                                "cudnn_enabled=True",
                                                "device=cpu",
                                                "dilation=[1, 1]",
                                                "end=9223372036854775807",
                                                "groups=1",
                                                "implicit=False",
                                                "keepdim=False",
                                                "layout=strided",
                                                "memory_format=contiguous_format",
                                                "memory_format=preserve_format",
                                                "non_blocking=False",
                                                "output_padding=[0, 0]",
                                                "padding_idx=-1",
                                                "pin_memory=False",
                                                "scale_grad_by_freq=False",
                                                "sparse=False",
                                                "step=1",
                                                "transposed=False"};

bool is_tensor(const Value& value) {
  return value.kind == Value::Kind::Tensor;
}

bool is_float(const Value& value) {
  return is_tensor(value) && value.tensor.dtype.text().find("float") != std::string_view::npos;
}

// Devices are named where a line has several, and where a tensor is created on an accelerator.
bool shows_devices(const Call& call) {
  Symbol first;
  for (const Values* values : {&call.arguments, &call.results}) {
    for (const Value& value : *values) {
      if (!is_tensor(value)) continue;
      if (!first.empty() && value.tensor.device != first) return true;
      first = value.tensor.device;
    }
  }
  return first.text() != "cpu" && std::ranges::none_of(call.arguments, is_tensor);
}

class LineMaker {
 public:
  LineMaker(Line& line, const Call& call, const LineStyle& style)
      : line_(line), call_(call), style_(style), shows_devices_(shows_devices(call)) {}

  void add_values(const Values& values, Token::Kind which) {
    std::string_view separator;
    for (size_t i = 0; i < values.size(); i += value_with_items(values, i).size()) {
      const std::span<const Value> value = value_with_items(values, i);
      if (std::ranges::any_of(value, is_tensor)) {
        line_.add(std::exchange(separator, ", "));
        is_tensor(value[0]) ? add_tensor(value[0], which) : add_list(value.subspan(1), which);
      } else if (const std::string text = plain_text(value); !text.empty()) {
        const size_t number = which == Argument ? options_++ : 0;
        if (number > style_.most_options) continue;
        line_.add(std::exchange(separator, ", "));
        line_.add(which == Argument && number == style_.most_options ? "..." : text,
                  which == Result && non_finite_in(value[0]) != 0 ? Alarm : Plain);
      }
    }
  }

  void add_tensor(const Value& value, Token::Kind which) {
    const TensorInfo& tensor = value.tensor;
    const bool has_name = which == Argument && !tensor.parameter.empty();
    const bool has_id = tensor.id > 0 && !(has_name && tensor.trainable);
    std::string_view space;
    const auto add = [&](std::string_view text, Token::Kind kind, int64_t id = 0) {
      line_.add(std::exchange(space, " "));
      line_.add(text, kind, id);
    };
    if (has_id) add(fmt::format("%{}", tensor.id), which, tensor.id);
    if (has_name) add(name_of(tensor), Parameter);
    const bool is_typed = which == Result || (has_name ? style_.has_parameter_types
                                                       : !has_id || typed_++ < style_.most_typed);
    if (is_typed) add(type_of(tensor), Type);

    // An argument's norm is on the line of the op that made it.
    const stats::Wanted wanted = which == Result ? style_.stats : stats::Wanted{};
    std::string text;
    if (wanted.summary) append_finite_stats(text, tensor);
    if (wanted.hash) append_hash(text, tensor);
    line_.add(text, Stats);
    text.clear();
    append_non_finite(text, tensor);
    line_.add(text, (non_finite_in(value) & ~kMinusInf) != 0 ? Alarm : Stats);
  }

 private:
  // Empty for an argument that is not worth its space.
  static std::string plain_text(std::span<const Value> value) {
    const std::string_view name = value[0].name.text();
    if (value[0].kind == Value::Kind::None && !name.empty()) return "";
    std::string text;
    for (const Value& item : value.size() > 1 ? value.subspan(1) : value) {
      if (!text.empty()) text += ", ";
      if (item.kind == Value::Kind::Float && item.real != std::round(item.real)) {
        text += fmt::format("{:g}", item.real);
      } else if (item.kind != Value::Kind::List) {
        append_item(text, item, {});
      }
    }
    if (value[0].kind == Value::Kind::List) text = "[" + text + "]";
    if (name.empty() || name == "self" || name == "other") return text;
    text = escaped(name) + "=" + text;
    return std::ranges::count(kUsualArguments, text) > 0 ? "" : text;
  }

  // The first items stand for the rest, but not for the first that has a NaN or an Inf.
  void add_list(std::span<const Value> items, Token::Kind which) {
    const auto first_bad = std::ranges::find_if(items, non_finite_in);
    const size_t most = style_.most_listed;
    size_t shown = 0;
    line_.add("[");
    for (auto item = items.begin(); item != items.end(); ++item) {
      if (shown >= most && item != first_bad && items.size() > most + 1) continue;
      if (shown++ > 0) line_.add(", ");
      is_tensor(*item) ? add_tensor(*item, which) : line_.add(plain_text({item, 1}));
    }
    line_.add(shown < items.size() ? fmt::format(", and {} more]", items.size() - shown) : "]");
  }

  // A line names each parameter once.
  std::string name_of(const TensorInfo& tensor) {
    const bool is_again = std::exchange(last_parameter_, tensor.parameter) == tensor.parameter;
    if (is_again && !tensor.role.empty()) return escaped(tensor.role.text());
    const auto name = short_name(tensor.parameter.text(), call_.where.site->module.text());
    return escaped(fmt::format("{}{}{}", name, tensor.role.empty() ? "" : ".", tensor.role.text()));
  }

  [[nodiscard]] std::string type_of(const TensorInfo& tensor) const {
    std::string text = dtype_text(tensor) + shape_text(tensor);
    if (shows_devices_) text += "@" + escaped(tensor.device.text());
    if (!tensor.form.empty()) text += " " + escaped(tensor.form.text());
    if (!tensor.placements.empty()) text += "[" + escaped(tensor.placements.text()) + "]";
    return text;
  }

  Line& line_;
  const Call& call_;
  LineStyle style_;
  bool shows_devices_;
  size_t typed_ = 0;
  size_t options_ = 0;
  Symbol last_parameter_;
};

// No result keeps the precision of the first input, or of another that has as many dimensions.
// Weights and running statistics often differ from it, and mean nothing by that.
void add_cast(Line& line, const Call& call) {
  const Value* result = std::ranges::find_if(call.results, is_float);
  if (result == call.results.end()) return;
  const Value* first = std::ranges::find_if(call.arguments, is_float);
  const Value* input = std::ranges::find_if(call.arguments, [&](const Value& value) {
    const bool is_like =
        is_activation(value) && value.tensor.shape.size() == result->tensor.shape.size();
    const auto has_its_dtype = [&](const Value& made) {
      return made.tensor.dtype == value.tensor.dtype;
    };
    return is_float(value) && (&value == first || is_like) &&
           std::ranges::none_of(call.results, has_its_dtype);
  });
  if (input == call.arguments.end()) return;
  line.add(fmt::format(" [{} to {}]", dtype_text(input->tensor), dtype_text(result->tensor)), Cast);
}

}  // namespace

void Line::add(std::string_view text, Token::Kind kind, int64_t id) {
  if (text.empty()) return;
  if (kind == Plain && !tokens.empty() && tokens.back().kind == Plain) {
    tokens.back().text += text;
  } else {
    tokens.push_back({kind, std::string(text), id});
  }
}

size_t Line::width() const {
  size_t width = 0;
  for (const Token& token : tokens) width += token.text.size();
  return width;
}

void add_op(Line& line, const Call& call, bool returned, const LineStyle& style) {
  LineMaker maker(line, call, style);
  line.add(escaped(call.op->name_without_overload()), Title);
  line.add("(");
  maker.add_values(call.arguments, Argument);
  line.add(")");
  if (returned && !call.results.empty()) {
    line.add(" -> ");
    maker.add_values(call.results, Result);
    add_cast(line, call);
  }
  if (call.where.phase == Phase::Recompute) line.add(" [recompute]", Faint);
  if (call.fell_back_to_cpu) line.add(" fell back to CPU", Alarm);
  if (call.failed()) line.add(" raised: " + escaped(call.message()), Alarm);
  if (!returned && !call.raised) line.add(" never returned", Alarm);
}

bool is_activation(const Value& value) {
  return value.tensor.parameter.empty() && !value.tensor.shape.empty();
}

void add_main_tensor(Line& line, const Call& call, Token::Kind which) {
  const Values& values = which == Result ? call.results : call.arguments;
  const Value* found = std::ranges::find_if(values, which == Result ? is_tensor : is_activation);
  if (found != values.end()) LineMaker(line, call, {}).add_tensor(*found, which);
}

std::string_view short_name(std::string_view name, std::string_view module) {
  constexpr size_t kLongestWholeOwner = 16;
  if (name.rfind('.') <= kLongestWholeOwner) return name;
  const size_t dot = module.rfind('.');
  return name_below(
      dot != std::string_view::npos ? module.substr(0, dot) : name.substr(0, name.find('.')), name);
}

bool is_kernels_helper(const Call& call) {
  const Where& where = call.where;
  return call.thread.tid != call.thread.pid && where.phase == Phase::Forward &&
         where.site->file.empty() && where.site->module.empty() &&
         call.op->is(Op::kView | Op::kAllocation);
}

std::string short_source_line(const Site& site) {
  const std::string line = source_line(site.file, site.line);
  return escaped(std::string_view(line).substr(site.line != 0 ? line.rfind('/') + 1 : 0));
}

unsigned non_finite_in(const Value& value) {
  if (value.kind == Value::Kind::Float) {
    if (std::isfinite(value.real)) return 0;
    return std::isnan(value.real) ? kNan : value.real > 0 ? kPlusInf : kMinusInf;
  }
  const auto& summary = value.tensor.stats.any_summary();
  if (!summary) return 0;
  return (summary->nan > 0 ? kNan : 0) | (summary->posinf > 0 ? kPlusInf : 0) |
         (summary->neginf > 0 ? kMinusInf : 0);
}

}  // namespace simple_trace::tree
