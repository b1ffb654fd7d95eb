#include "model/operands.h"

#include <algorithm>
#include <utility>

namespace simple_trace::model {
namespace {

// The entry for `item` in the list that starts at `head`, or null if the list is not one by item.
const Value* entry_for(const Value& head, Item item) {
  // A long list of numbers is cut short, and its last entry, "...", stands for the rest.
  const bool is_cut = (&head)[head.integer].kind == Value::Kind::Word;
  if (head.integer != item.count && !is_cut) return nullptr;
  return &head + std::min(item.index + 1, head.integer);
}

void select_entries(const Values& values, Item item, Values& out) {
  out.clear();
  for (size_t i = 0; i < values.size(); ++i) {
    const Value& value = values[i];
    const Value* entry = value.kind == Value::Kind::List ? entry_for(value, item) : nullptr;
    if (entry != nullptr) {
      out.add(Value::Kind::List, value.name).integer = 1;
      i += value.integer;
    }
    out.add(Value::Kind::None) = entry != nullptr ? *entry : value;
  }
}

bool switches_dropout_off(const Value& argument) {
  const std::string_view name = argument.name.text();
  if (argument.kind == Value::Kind::Float)
    return argument.real == 0 && (name == "dropout_p" || name == "dropout");
  return argument.kind == Value::Kind::Bool && argument.integer == 0 &&
         (name == "train" || name == "training");
}

const TensorInfo* tensor_named(const Call& call, std::initializer_list<std::string_view> names) {
  const auto* found = std::ranges::find_if(call.arguments, [&](const Value& argument) {
    return argument.kind == Value::Kind::Tensor &&
           std::ranges::count(names, argument.name.text()) > 0;
  });
  return found != call.arguments.end() ? &found->tensor : nullptr;
}

// The offsets that bound a result, or null, and the dimension along which they do.
std::pair<const TensorInfo*, size_t> offsets_for(const Call& call, size_t result) {
  const size_t rank = call.results[result].tensor.shape.size();
  if (!call.op->has(Fact::Attention)) {
    // The groups divide whichever of the two matrices has two dimensions.
    const TensorInfo* left = tensor_in(call.arguments, 0);
    if (left == nullptr || rank != 2) return {};
    return {tensor_named(call, {"offs"}), left->shape.size() == 2 ? 0 : 1};
  }
  // Packed sequences end in [tokens, heads, features]. A backward op returns three gradients.
  if (rank < 3 || result > 2) return {};
  const bool is_of_queries = result == 0 || call.results[result].tensor.written;
  return {is_of_queries ? tensor_named(call, {"cum_seq_q", "cu_seqlens_q"})
                        : tensor_named(call, {"cum_seq_k", "cu_seqlens_k"}),
          rank - 3};
}

}  // namespace

bool is_floating_point(const TensorInfo& tensor) {
  const std::string_view dtype = tensor.dtype.text();
  return dtype.find("float") != std::string_view::npos ||
         dtype.find("complex") != std::string_view::npos;
}

std::optional<size_t> dimension_of(const Call& call) {
  const Value* given = call.argument("dim");
  if (given == nullptr || given->kind != Value::Kind::Int) return std::nullopt;
  const int64_t count = std::ssize(call.arguments[0].tensor.shape);
  const int64_t dimension = given->integer + (given->integer < 0 ? count : 0);
  return dimension >= 0 && dimension < count ? std::optional<size_t>(dimension) : std::nullopt;
}

bool gives_view(const Call& call) {
  const auto* result = std::ranges::find_if(call.results, has_storage);
  if (result == call.results.end() || (result->tensor.written && !call.op->is(Op::kView)))
    return false;
  return std::ranges::any_of(call.arguments, [&](const Value& argument) {
    return argument.tensor.storage == result->tensor.storage;
  });
}

bool takes_parameter(const Call& call) {
  return std::ranges::any_of(call.arguments, [](const Value& value) {
    return value.kind == Value::Kind::Tensor && value.tensor.is_parameter();
  });
}

bool hands_values_to_program(const Call& call) {
  return call.op->is(Op::kExamines) && (call.op->has(Fact::GivesNumber) ||
                                        (call.op->has(Fact::EndsConversion) && call.depth == 0));
}

bool draws_random_numbers(const Call& call) {
  const Op& op = *call.op;
  return (op.is(Op::kRandom) || op.has(Fact::Random)) && !op.has(Fact::OnlyTaggedRandom) &&
         std::ranges::none_of(call.arguments, switches_dropout_off);
}

std::optional<UnwrittenEnd> unwritten_end_of(
    const Call& call, size_t result, const std::function<double(const TensorInfo&)>& last_offset) {
  if (!call.op->has(Fact::StopsAtLastOffset) || call.is_opaque_result(result)) return std::nullopt;
  const auto [offsets, dimension] = offsets_for(call, result);
  if (offsets == nullptr) return std::nullopt;
  const double last = offsets->stats.summary ? offsets->stats.summary->max : last_offset(*offsets);
  const auto size = static_cast<double>(call.results[result].tensor.shape[dimension]);
  if (!(last >= 0 && last < size)) return std::nullopt;
  return UnwrittenEnd{dimension, static_cast<int64_t>(last)};
}

ArgumentStorages::ArgumentStorages(const Call& call) : call_(call) {
  constexpr size_t kFewestWorthSorting = 32;
  if (call.arguments.size() < kFewestWorthSorting) return;
  for (const Value& argument : call.arguments) {
    if (has_storage(argument)) sorted_.push_back(argument.tensor.storage);
  }
  std::ranges::sort(sorted_);
}

bool ArgumentStorages::contains(uint64_t storage) const {
  if (!sorted_.empty()) return std::ranges::binary_search(sorted_, storage);
  return std::ranges::any_of(call_.arguments, [&](const Value& argument) {
    return has_storage(argument) && argument.tensor.storage == storage;
  });
}

std::optional<Item> item_of(const Call& call, size_t result) {
  for (size_t i = 0; i < result && call.op->has(Fact::ByItem); ++i) {
    const Value& head = call.results[i];
    if (head.kind != Value::Kind::List) continue;
    if (std::cmp_less_equal(result - i, head.integer))
      return Item{static_cast<int64_t>(result - i - 1), head.integer};
    i += head.integer;
  }
  return std::nullopt;
}

int64_t count_items(const Call& call) {
  if (!call.op->has(Fact::ByItem) || call.results.empty()) return 0;
  const int64_t count = call.results[0].integer;
  for (size_t i = 0; i < call.results.size(); i += count + 1) {
    if (call.results[i].kind != Value::Kind::List || call.results[i].integer != count) return 0;
  }
  return count;
}

void select_item(const Call& call, Item item, Call& out) {
  std::tie(out.op, out.thread, out.index, out.depth) =
      std::tie(call.op, call.thread, call.index, call.depth);
  std::tie(out.time_ns, out.where, out.duration_ns) =
      std::tie(call.time_ns, call.where, call.duration_ns);
  select_entries(call.arguments, item, out.arguments);
  select_entries(call.results, item, out.results);
}

std::vector<const Value*> inputs_of(const Call& call, size_t result) {
  const std::optional<Item> item = item_of(call, result);
  std::vector<const Value*> inputs;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const Value& argument = call.arguments[i];
    if (argument.kind != Value::Kind::List) {
      inputs.push_back(&argument);
    } else if (const Value* entry = item ? entry_for(argument, *item) : nullptr) {
      inputs.push_back(entry);
      i += argument.integer;
    }
  }
  return inputs;
}

}  // namespace simple_trace::model
