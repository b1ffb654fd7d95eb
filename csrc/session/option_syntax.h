#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

// The punctuation of SIMPLE_TRACE, and of lists wherever they are given.
namespace simple_trace {

// Splits at the commas that are outside quotes and a glob's brackets, and drops empty parts. A
// quote counts only at the start of a part or of its value. Throws std::invalid_argument if one is
// open.
std::vector<std::string_view> split_at_commas(std::string_view text);

// Text that was copied from a document has curly quotes, non-breaking spaces or a byte order mark.
// They stay as they are in the middle of a value, where they may belong to a path.
std::string with_plain_punctuation(std::string_view text);

bool is_quoted(std::string_view text);
// Without the quotes around it, if it has any.
std::string_view unquoted(std::string_view text);
// Docker's and systemd's files of variables leave the quotes around the whole text in. The same
// quotes may open a value within it, as in "check,output="a.trace"".
std::string_view without_outer_quotes(std::string_view text);

// The option values that have a syntax of their own. The parsers throw std::invalid_argument with
// what should have been given.

struct StepRange {
  int64_t first = 0;
  int64_t last = std::numeric_limits<int64_t>::max();

  [[nodiscard]] bool contains(int64_t step) const { return step >= first && step <= last; }
};
// "3", "3-5" or "3-". Empty means every step.
StepRange parse_steps(std::string_view text);

// "64MB", in bytes, with units of 1024. Empty means 0, for no bound.
uint64_t parse_size(std::string_view text);

// "USR1" or "USR2", with or without "SIG". Empty means 0.
int parse_signal(std::string_view text);

}  // namespace simple_trace
