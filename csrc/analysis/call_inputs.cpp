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

bool is_among_arguments(const Call& call, uint64_t storage) {
  return std::ranges::any_of(call.arguments, [&](const Value& argument) {
    return is_followed(argument) && argument.tensor.storage == storage;
  });
}

std::vector<const Value*> inputs_of(const Call& call, size_t result) {
  size_t list = result;
  while (list > 0 && call.results[list].kind != Value::Kind::List) --list;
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
