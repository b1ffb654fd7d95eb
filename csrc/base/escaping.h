#pragma once

#include <span>
#include <string>
#include <string_view>

// Keeps a user's text from breaking a line or steering a terminal. The characters that could are
// the C0 and C1 controls, the line separators, and those that change the direction of text.
namespace simple_trace {

void append_escaped(std::string& out, std::string_view text);
std::string escaped(std::string_view text);
// The same, but it keeps the newlines.
std::string escaped_lines(std::string_view text);
// For a signal handler, which may not allocate: it turns their bytes into question marks.
void blank_out_controls(std::span<char> text);
// For valid JSON, in which only the C0 controls have been escaped.
std::string escaped_json(std::string json);
// For JSON that goes inside a Python string in triple quotes, which nothing may end early.
std::string without_apostrophes(std::string_view json);

}  // namespace simple_trace
