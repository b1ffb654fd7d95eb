#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// Reading words and numbers as people type them.
namespace simple_trace {

std::string_view trimmed(std::string_view text);
std::string_view first_line(std::string_view text);
std::string lowercase(std::string_view text);
std::optional<int64_t> parse_integer(std::string_view text);
// 1, on, true, yes and their opposites, in any letter case.
std::optional<bool> parse_switch(std::string_view text);
// Whether any of the shell-style patterns matches the whole text.
bool any_matches(const std::vector<std::string>& globs, std::string_view text);
// The candidate that takes the fewest edits to reach.
std::string_view nearest(std::string_view word, std::span<const std::string_view> candidates);
// "~/x" and "~user/x" spelt out, since no shell does that in SIMPLE_TRACE=norms,output=~/x.
std::string with_home(const std::string& path);
// The user's text in quotes, on one line and cut short, for a message.
std::string quote(std::string_view text);
// At most `limit` bytes of `text`, not ending inside a UTF-8 character.
std::string_view prefix(std::string_view text, size_t limit);

}  // namespace simple_trace
