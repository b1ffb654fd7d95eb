#include "trace/option_text.h"

#include <algorithm>
#include <stdexcept>

#include "trace/spelling.h"

namespace simple_trace {
namespace {

constexpr size_t kLongestBrackets = 256;

bool is_quote(char letter) {
  return letter == '"' || letter == '\'';
}

size_t end_of_part(std::string_view text) {
  bool may_open = true;
  bool has_value = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == ',') return at;
    if (is_quote(letter) && may_open) {
      at = text.find(letter, at + 1);
      if (at == std::string_view::npos)
        throw std::invalid_argument("the quote in " + quote(text) + " is not closed");
    } else if (letter == '[') {
      const std::string_view inside = text.substr(at, kLongestBrackets);
      const size_t end = inside.find_first_of("]=");
      if (end != std::string_view::npos && inside[end] == ']') at += end;
    }
    may_open = (may_open && letter == ' ') || (letter == '=' && !has_value);
    has_value |= letter == '=';
  }
  return text.size();
}

}  // namespace

std::vector<std::string_view> split_at_commas(std::string_view text) {
  std::vector<std::string_view> parts;
  while (!(text = trimmed(text)).empty()) {
    const size_t end = end_of_part(text);
    if (end > 0) parts.push_back(trimmed(text.substr(0, end)));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

bool is_quoted(std::string_view text) {
  return text.size() >= 2 && is_quote(text[0]) && text.find(text[0], 1) == text.size() - 1;
}

std::string_view unquoted(std::string_view text) {
  return is_quoted(text) ? text.substr(1, text.size() - 2) : text;
}

}  // namespace simple_trace
