#pragma once

#include <span>
#include <string>
#include <vector>

#include "event/call.h"

// How an op reads in the tree and on the page.
namespace simple_trace::tree {

struct Token {
  // The page's script knows these numbers.
  enum class Kind : uint8_t {
    Plain,
    Title,  // an op or a heading
    Argument,
    Result,
    Parameter,
    Type,
    Stats,
    Alarm,  // a NaN, an overflow or an error
    Cast,   // "[f32 to bf16]"
    Faint,
  };

  Kind kind;
  std::string text;
  int64_t id = 0;  // of an Argument or a Result
};

struct Line {
  std::vector<Token> tokens;

  void add(std::string_view text, Token::Kind kind = Token::Kind::Plain, int64_t id = 0);
  [[nodiscard]] size_t width() const;
};

// The last three shorten a line that is too long.
struct LineStyle {
  stats::Wanted stats{};
  size_t most_listed = 2;  // of a list of tensors
  bool has_parameter_types = true;
  size_t most_typed = SIZE_MAX;    // of the other arguments that have an id
  size_t most_options = SIZE_MAX;  // arguments that are no tensors
};

// aten::mm(%1 f32[2,3], fc.weight f32[3,4]) -> %2 f32[2,4]
void add_op(Line& line, const Call& call, bool returned, const LineStyle& style);
// Its first result or its first input, as `which` says, if it has such a tensor.
void add_main_tensor(Line& line, const Call& call, Token::Kind which);
// Whether it is a tensor other than a parameter or a single number.
bool is_activation(const Value& value);
// A long name without the start that the heading of `module` gives, or else without the model's.
std::string_view short_name(std::string_view name, std::string_view module);
// A kernel that works in parallel calls ops on the threads of its pool, where they seem top-level.
bool is_kernels_helper(const Call& call);
// model.py:12
std::string short_source_line(const Site& site);

// The value at this position, together with its items if it is a list.
inline std::span<const Value> value_with_items(const Values& values, size_t position) {
  const Value& head = values[position];
  return {&head, 1 + (head.kind == Value::Kind::List ? static_cast<size_t>(head.integer) : 0)};
}

// Bits for the kinds of non-finite number that a value is known to hold.
enum NonFinite : uint8_t { kNan = 1, kPlusInf = 2, kMinusInf = 4 };
unsigned non_finite_in(const Value& value);

}  // namespace simple_trace::tree
