#include "analysis/flow/operands.h"

#include <algorithm>
#include <utility>

namespace simple_trace::analysis {
namespace {

// The position of the list that a result is in, if the op treats its lists item by item.
std::optional<size_t> list_by_item(const Call& call, size_t result) {
  const std::string_view name = call.op->name.text();
  if (name.find("_foreach_") == std::string_view::npos && !name.starts_with("aten::_fused_"))
    return std::nullopt;
  for (size_t i = 0; i < result; ++i) {
    if (call.results[i].kind != Value::Kind::List) continue;
    if (std::cmp_less_equal(result - i, call.results[i].integer)) return i;
    i += call.results[i].integer;
  }
  return std::nullopt;
}

}  // namespace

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
  const std::optional<size_t> list = list_by_item(call, result);
  std::vector<const Value*> inputs;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const Value& argument = call.arguments[i];
    if (argument.kind != Value::Kind::List) {
      inputs.push_back(&argument);
    } else if (list && argument.integer == call.results[*list].integer) {
      inputs.push_back(&call.arguments[i + result - *list]);
      i += argument.integer;
    }
  }
  return inputs;
}

std::optional<Call> item_of(const Call& call, size_t result) {
  const std::optional<size_t> list = list_by_item(call, result);
  if (!list) return std::nullopt;
  const auto add_item = [&](Values& to, const Value& head) {
    to.add(Value::Kind::List, head.name).integer = 1;
    to.add(Value::Kind::None) = (&head)[std::min<size_t>(result - *list, head.integer)];
  };
  Call item = call.head();
  item.duration_ns = call.duration_ns;
  add_item(item.results, call.results[*list]);
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const Value& argument = call.arguments[i];
    // A long list of numbers was cut short, and ends with "...".
    if (argument.kind == Value::Kind::List &&
        (argument.integer == call.results[*list].integer ||
         (&argument)[argument.integer].kind == Value::Kind::Word)) {
      add_item(item.arguments, argument);
      i += argument.integer;
    } else {
      item.arguments.add(Value::Kind::None) = argument;
    }
  }
  return item;
}

}  // namespace simple_trace::analysis
