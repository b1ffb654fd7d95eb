#include "session/option_syntax.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <csignal>
#include <stdexcept>

#include "base/text.h"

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

std::string with_plain_punctuation(std::string_view text) {
  constexpr std::pair<std::string_view, char> kPlain[] = {{"\u201c", '"'},  {"\u201d", '"'},
                                                          {"\u2018", '\''}, {"\u2019", '\''},
                                                          {"\u00a0", ' '},  {"\ufeff", ' '}};
  const auto is_edge = [](std::string_view side, bool is_before) {
    side = trimmed(side);
    return side.empty() || std::string_view(",=").find(is_before ? side.back() : side.front()) !=
                               std::string_view::npos;
  };
  std::string plain;
  while (!text.empty()) {
    const auto* fancy =
        std::ranges::find_if(kPlain, [&](const auto& one) { return text.starts_with(one.first); });
    const bool is_replaced =
        fancy != std::end(kPlain) &&
        (is_edge(plain, true) || is_edge(text.substr(fancy->first.size()), false));
    plain += is_replaced ? fancy->second : text.front();
    text.remove_prefix(is_replaced ? fancy->first.size() : 1);
  }
  return plain;
}

bool is_quoted(std::string_view text) {
  return text.size() >= 2 && is_quote(text[0]) && text.find(text[0], 1) == text.size() - 1;
}

std::string_view unquoted(std::string_view text) {
  return is_quoted(text) ? text.substr(1, text.size() - 2) : text;
}

std::string_view without_outer_quotes(std::string_view text) {
  const bool is_enclosed = text.size() > 2 && is_quote(text[0]) && text.back() == text[0];
  if (is_enclosed && text[text.find(text[0], 1) - 1] == '=') return text.substr(1, text.size() - 2);
  return unquoted(text);
}

StepRange parse_steps(std::string_view text) {
  if (text.empty()) return {};
  const size_t dash = text.find('-');
  const auto first = parse_integer(text.substr(0, dash));
  const std::string_view rest =
      dash == std::string_view::npos ? text : trimmed(text.substr(dash + 1));
  const auto last = rest.empty() ? StepRange().last : parse_integer(rest);
  if (!first || !last || *first > *last) {
    throw std::invalid_argument("use a step (3), a range that includes both ends (3-5), or 3-");
  }
  return {*first, *last};
}

uint64_t parse_size(std::string_view text) {
  if (text.empty()) return 0;
  text = trimmed(text);
  double number = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  const std::string unit = lowercase(trimmed(text.substr(end - text.data())));
  const size_t power = unit.empty() ? 0 : std::string_view("kmgt").find(unit[0]) + 1;
  const std::string suffix = unit.substr(power > 0 ? 1 : 0);
  const double bytes = std::ldexp(number, 10 * static_cast<int>(power));
  if (!(suffix.empty() || suffix == "b" || suffix == "ib") ||
      !(bytes >= 0x1p16 && bytes <= 0x1p50)) {
    throw std::invalid_argument("use a size from 64KB up, such as 64MB or 2GB");
  }
  return static_cast<uint64_t>(bytes);
}

int parse_signal(std::string_view text) {
  if (text.empty()) return 0;
  const std::string name = lowercase(trimmed(text));
  if (name == "usr1" || name == "sigusr1") return SIGUSR1;
  if (name == "usr2" || name == "sigusr2") return SIGUSR2;
  throw std::invalid_argument("use USR1 or USR2");
}

}  // namespace simple_trace
