#include "diff/settings.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>

#include "diff/history.h"
#include "report/report.h"

namespace simple_trace::diff {
namespace {

constexpr size_t kMaxSettings = 16;
constexpr size_t kMaxNamed = 2;

bool is_additive_mask(const StatePtr& state) {
  const TensorState& known = state->norm < 0 ? state->stored() : *state;
  return known.has_inf || known.min < kMaskedScore;
}

// One run divides by 4 where the other multiplies by 0.25, or by 0.5 twice.
bool have_same_effect(const Setting& a, const Setting& b) {
  if (a.kind != b.kind || a.kind != Setting::Kind::Number) return a.kind == b.kind;
  const double y = b.number;
  return std::ranges::any_of(std::array{y, 1 / y, y * y, std::sqrt(y), 1 - y}, [&](double form) {
    return std::abs(a.number - form) <= 1e-6 * std::abs(a.number);
  });
}

std::string clause_for(char side, const Setting& setting) {
  const Site line{
      .file = setting.site->file, .line = setting.site->line, .caller_file = setting.site->file};
  const std::string op = location_text(*setting.op, {.site = &line});
  switch (setting.kind) {
    case Setting::Kind::Draw: return fmt::format("only {} draws random numbers ({})", side, op);
    case Setting::Kind::Mask:
      return fmt::format("only {} applies a mask ({}{}{})", side, setting.name.text(),
                         setting.name.empty() ? "" : " of ", op);
    default:
      return fmt::format("only {} has {}={:.6g} ({})", side, setting.name.text(), setting.number,
                         op);
  }
}

}  // namespace

SettingList settings_of(const Call& call, const Op& called, const Node& node) {
  SettingList settings;
  const auto add = [&](Setting::Kind kind, Symbol name = {}, double number = 0) {
    if (settings.size() < kMaxSettings)
      settings.push_back({kind, name, number, &called, node.site});
  };
  const Op& op = *call.op;
  if (node.draws_random_numbers) add(Setting::Kind::Draw);
  if (op.has(Fact::Masks) || (op.has(Fact::Adds, Fact::AddsProducts) &&
                              std::ranges::any_of(node.inputs, is_additive_mask))) {
    add(Setting::Kind::Mask);
  }
  for (const Value& argument : call.arguments) {
    const std::string_view name = argument.name.text();
    const bool is_factor = argument.kind == Value::Kind::Int && op.has(Fact::Mul, Fact::Div);
    if (argument.kind == Value::Kind::Float || is_factor) {
      const double number = is_factor ? static_cast<double>(argument.integer) : argument.real;
      if (number != 0 && number != 1 && number > kMaskedScore && std::isfinite(number))
        add(Setting::Kind::Number, argument.name, number);
    } else if (name == "num_heads" || name == "num_head") {
      // A whole attention layer scales its scores without saying so.
      if (argument.integer > 0 && !node.inputs.empty())
        add(Setting::Kind::Number, Symbol("scale"),
            std::sqrt(static_cast<double>(argument.integer) /
                      static_cast<double>(node.inputs[0]->row_length)));
    } else if (!op.has(Fact::Attention)) {
      continue;
    } else if (name == "scale" && !node.inputs.empty()) {
      add(Setting::Kind::Number, argument.name,
          1 / std::sqrt(static_cast<double>(node.inputs[0]->row_length)));
    } else if (argument.kind == Value::Kind::Bool
                   ? name == "is_causal" && argument.integer != 0
                   : argument.kind == Value::Kind::Tensor &&
                         (name == "attn_mask" || name == "attn_bias" || name == "mask")) {
      add(Setting::Kind::Mask, argument.name);
    }
  }
  return settings;
}

bool have_other_constants(const Node& a, const Node& b) {
  return a.arguments != b.arguments && a.settings.size() == b.settings.size() &&
         !std::ranges::equal(a.settings, b.settings, have_same_effect);
}

void add_new(SettingList& settings, const SettingList& more) {
  for (const Setting& setting : more) {
    const bool is_new = std::ranges::none_of(settings, [&](const Setting& known) {
      return known.kind == setting.kind && known.number == setting.number;
    });
    if (is_new && (settings.size() < kMaxSettings || setting.kind != Setting::Kind::Number))
      settings.push_back(setting);
  }
}

std::shared_ptr<const SettingList> settings_up_to(const Node& node) {
  std::shared_ptr<const SettingList> all;
  const auto extend = [&](const SettingList& more) {
    SettingList joined = all ? *all : SettingList();
    add_new(joined, more);
    all = std::make_shared<SettingList>(std::move(joined));
  };
  for (const StatePtr& input : node.inputs) {
    const auto& earlier = history_of(*input).settings;
    if (!all) all = earlier;
    if (earlier && earlier != all) extend(*earlier);
  }
  if (!node.settings.empty()) extend(node.settings);
  return all;
}

std::vector<std::string> one_sided_settings(const std::array<SettingList, 2>& settings) {
  std::vector<std::string> clauses;
  for (const size_t side : {0, 1}) {
    SettingList own = settings[side];
    std::erase_if(own, [&](const Setting& setting) {
      return std::ranges::any_of(settings[1 - side], [&](const Setting& other) {
        return have_same_effect(setting, other) || have_same_effect(other, setting);
      });
    });
    std::ranges::stable_sort(own, {}, &Setting::kind);
    // The constants of a draw say nothing more.
    const bool draws = !own.empty() && own[0].kind == Setting::Kind::Draw;
    for (size_t i = 0; i < std::min(own.size(), draws ? 1 : kMaxNamed); ++i)
      clauses.push_back(clause_for("ab"[side], own[i]));
  }
  return clauses;
}

}  // namespace simple_trace::diff
