#pragma once

#include <string_view>
#include <vector>

// The punctuation of SIMPLE_TRACE, and of lists wherever they are given.
namespace simple_trace {

// Splits at the commas that are outside quotes and a glob's brackets, and drops empty parts. A
// quote counts only at the start of a part or of its value. Throws std::invalid_argument if one is
// open.
std::vector<std::string_view> split_at_commas(std::string_view text);

bool is_quoted(std::string_view text);
// Without the quotes around it, if it has any.
std::string_view unquoted(std::string_view text);

}  // namespace simple_trace
