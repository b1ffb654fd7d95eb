#include "analysis/call_inputs.h"

#include <algorithm>
#include <utility>

namespace simple_trace::analysis {

bool is_followed(const Value& value) {
  return value.kind == Value::Kind::Tensor && value.tensor.storage != 0;
}

bool is_read(const Call& call, const Value& argument) {
  return is_followed(argument) && !(argument.tensor.written && call.op->is(Op::kOverwrites));
}

ArgumentStorages::ArgumentStorages(const Call& call) : call_(call) {
  constexpr size_t kFewestWorthSorting = 32;
  if (call.arguments.size() < kFewestWorthSorting) return;
  for (const Value& argument : call.arguments) {
    if (is_followed(argument)) sorted_.push_back(argument.tensor.storage);
  }
  std::ranges::sort(sorted_);
}

bool ArgumentStorages::contains(uint64_t storage) const {
  if (!sorted_.empty()) return std::ranges::binary_search(sorted_, storage);
  return std::ranges::any_of(call_.arguments, [&](const Value& argument) {
    return is_followed(argument) && argument.tensor.storage == storage;
  });
}

std::vector<const Value*> inputs_of(const Call& call, size_t result) {
  size_t list = 0;
  for (size_t i = 0; i <= result; ++i) {
    if (call.results[i].kind != Value::Kind::List) continue;
    list = i;
    i += call.results[i].integer;
  }
  const Value& head = call.results[list];
  const std::string_view name = call.op->name.text();
  const bool by_item =
      head.kind == Value::Kind::List && std::cmp_less_equal(result - list, head.integer) &&
      (name.find("_foreach_") != std::string_view::npos || name.starts_with("aten::_fused_"));
  std::vector<const Value*> inputs;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const Value& argument = call.arguments[i];
    if (argument.kind != Value::Kind::List) {
      inputs.push_back(&argument);
    } else if (by_item && argument.integer == head.integer) {
      inputs.push_back(&call.arguments[i + result - list]);
      i += argument.integer;
    }
  }
  return inputs;
}

}  // namespace simple_trace::analysis
