#include "base/text.h"

#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <charconv>
#include <numeric>
#include <utility>

#include "base/escaping.h"

namespace simple_trace {
namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      // A substitution costs two, which favours candidates that share letters over short ones.
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 2);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string_view first_line(std::string_view text) {
  text = trimmed(text);
  return text.substr(0, text.find('\n'));
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  text = trimmed(text);
  int64_t number = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  return error == std::errc() && stop == end ? std::optional(number) : std::nullopt;
}

std::optional<bool> parse_switch(std::string_view text) {
  const std::string word = lowercase(trimmed(text));
  if (word == "1" || word == "on" || word == "true" || word == "yes") return true;
  if (word == "0" || word == "off" || word == "false" || word == "no") return false;
  return std::nullopt;
}

bool any_matches(const std::vector<std::string>& globs, std::string_view text) {
  const std::string terminated(text);
  return std::ranges::any_of(globs, [&](const std::string& glob) {
    return fnmatch(glob.c_str(), terminated.c_str(), 0) == 0;
  });
}

std::string_view nearest(std::string_view word, std::span<const std::string_view> candidates) {
  const std::string start = lowercase(word.substr(0, 64));
  return *std::ranges::min_element(
      candidates, {}, [&](std::string_view candidate) { return edit_distance(start, candidate); });
}

std::string with_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t slash = std::min(path.find('/'), path.size());
  glob_t found{};
  const bool is_home =
      glob(path.substr(0, slash).c_str(), GLOB_TILDE_CHECK | GLOB_NOMAGIC, nullptr, &found) == 0 &&
      found.gl_pathv[0][0] == '/';
  std::string expanded = is_home ? found.gl_pathv[0] + path.substr(slash) : path;
  globfree(&found);
  return expanded;
}

std::string quote(std::string_view text) {
  std::string shown(prefix(text, 300));
  std::ranges::replace_if(shown, [](unsigned char c) { return c < ' '; }, ' ');
  return "'" + escaped(shown) + (shown.size() < text.size() ? "...'" : "'");
}

std::string_view prefix(std::string_view text, size_t limit) {
  if (text.size() <= limit) return text;
  while (limit > 0 && (static_cast<unsigned char>(text[limit]) & 0xc0U) == 0x80) --limit;
  return text.substr(0, limit);
}

}  // namespace simple_trace
