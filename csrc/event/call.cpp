#include "event/call.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/leaked_singleton.h"
#include "base/text.h"

namespace simple_trace {

const Op& Op::intern(Symbol name, Symbol kernel, uint16_t traits) {
  const std::lock_guard lock(process::mutex());
  auto& ops =
      leaked_singleton([] { return std::map<std::tuple<uint32_t, uint32_t, uint16_t>, Op>(); });
  const auto id = static_cast<uint32_t>(ops.size());
  const auto [at, is_new] = ops.try_emplace({name.id(), kernel.id(), traits});
  if (is_new) at->second = {name, kernel, traits, id, Facts::of(name.text())};
  return at->second;
}

const Value* Call::argument(std::string_view name) const {
  const Value* found =
      std::ranges::find(arguments, name, [](const Value& value) { return value.name.text(); });
  return found != arguments.end() ? found : nullptr;
}

bool Call::is_set(std::string_view name) const {
  const Value* value = argument(name);
  return value != nullptr &&
         (value->kind == Value::Kind::Bool || value->kind == Value::Kind::Int) &&
         value->integer != 0;
}

std::optional<bool> Call::is_in_training_mode() const {
  if (!op->has(Fact::HasDropout, Fact::BatchNorm)) return std::nullopt;
  bool has_modes = false;
  bool is_on = true;  // attention has only a rate
  for (const Value& value : arguments) {
    const std::string_view name = value.name.text();
    if (value.kind == Value::Kind::Bool && name.starts_with("train")) is_on = value.integer != 0;
    if (value.kind == Value::Kind::Float && (name == "p" || name.starts_with("dropout")))
      has_modes = value.real > 0;
    has_modes |= value.kind == Value::Kind::Tensor && name == "running_mean";
  }
  return has_modes ? std::optional(is_on) : std::nullopt;
}

std::pair<std::string_view, std::optional<int64_t>> CallId::parts_of(std::string_view text) {
  const size_t number = text.find_last_of(":/") + 1;
  return {text.substr(0, number), parse_integer(text.substr(number))};
}

}  // namespace simple_trace
