#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "event/call.h"
#include "event/dump_store.h"

// What a call reads and writes, and which of its arguments go into which of its results.
namespace simple_trace::model {

// Whether it is a tensor whose storage is known, so that its values can be followed between ops.
inline bool has_storage(const Value& value) {
  return value.kind == Value::Kind::Tensor && value.tensor.storage != 0;
}

// Whether it is a tensor whose values the call uses, rather than one that it only overwrites.
inline bool is_input(const Call& call, const Value& argument) {
  return argument.kind == Value::Kind::Tensor &&
         !(argument.tensor.written && call.op->is(Op::kOverwrites));
}

inline bool is_input_with_storage(const Call& call, const Value& argument) {
  return has_storage(argument) && is_input(call, argument);
}

// A checkpoint's second forward pass counts too.
inline bool is_backward(const Call& call) {
  return call.where.phase == Phase::Backward || call.where.phase == Phase::Recompute;
}

// Null if the value at this position is missing, or is no tensor with a known storage.
inline const TensorInfo* tensor_in(const Values& values, size_t position) {
  return position < values.size() && has_storage(values[position]) ? &values[position].tensor
                                                                   : nullptr;
}

// Empty unless it is an integer or a float.
inline std::optional<double> number_in(const Value& value) {
  if (value.kind == Value::Kind::Int) return static_cast<double>(value.integer);
  return value.kind == Value::Kind::Float ? std::optional(value.real) : std::nullopt;
}

bool takes_parameter(const Call& call);

// The dimension that its argument `dim` names, counted from the front, if there is one.
std::optional<size_t> dimension_of(const Call& call);

// Whether its result is only another way to look at an argument's memory.
bool gives_view(const Call& call);

// Whether its result has the numbers of one of its arguments, perhaps in another dtype or order.
inline bool only_copies(const Op& op) {
  return op.is(Op::kView) || op.has(Fact::Copies, Fact::Clones, Fact::CopiesIfNeeded);
}

// The same if that argument is the first.
inline bool copies_first_argument(const Op& op) {
  return only_copies(op) && !op.has(Fact::CopiesInto);
}

// True for complex numbers too.
bool is_floating_point(const TensorInfo& tensor);

// Whether the program gets the values of the first argument, as from item(), tolist() or numpy().
bool hands_values_to_program(const Call& call);

// False for an op that could draw some, but whose dropout is switched off.
bool draws_random_numbers(const Call& call);

// The end of a result that its op leaves unwritten: see Fact::StopsAtLastOffset.
struct UnwrittenEnd {
  size_t dimension;
  int64_t first;
};
// `last_offset` gives the largest value of one of the call's arguments, or NaN if that is unknown.
std::optional<UnwrittenEnd> unwritten_end_of(
    const Call& call, size_t result, const std::function<double(const TensorInfo&)>& last_offset);

// The storages among a call's arguments, of which a foreach op may have thousands.
class ArgumentStorages {
 public:
  explicit ArgumentStorages(const Call& call);
  [[nodiscard]] bool contains(uint64_t storage) const;

 private:
  const Call& call_;
  std::vector<uint64_t> sorted_;  // empty if there are only a few
};

// The item that the result at this position belongs to, if the op works item by item.
std::optional<Item> item_of(const Call& call, size_t result);
// How many items the call has if every result belongs to one, and otherwise 0.
int64_t count_items(const Call& call);
// Makes `out` the call as it would be for that item alone, with lists of length one.
void select_item(const Call& call, Item item, Call& out);

// The arguments that went into the result at this position, without the heads of lists.
std::vector<const Value*> inputs_of(const Call& call, size_t result);

}  // namespace simple_trace::model
