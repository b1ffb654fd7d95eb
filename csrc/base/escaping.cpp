#include "base/escaping.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <bit>
#include <cstdint>

namespace simple_trace {
namespace {

struct Character {
  uint32_t code;
  size_t bytes;
};

// A byte that begins no UTF-8 sequence stands for itself, as it does on an 8-bit terminal.
Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t bytes = std::countl_one(lead);
  if (bytes < 2 || bytes > 4 || bytes > text.size()) return {lead, 1};
  uint32_t code = lead & (0x7fU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xc0) != 0x80) return {lead, 1};
    code = code << 6 | (next & 0x3f);
  }
  return {code, bytes};
}

bool is_control(uint32_t code) {
  return code < ' ' || (code >= 0x7f && code <= 0x9f) || code == 0x61c || code == 0x200e ||
         code == 0x200f || (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

constexpr auto is_plain_ascii = [](char letter) { return letter >= ' ' && letter < 0x7f; };

template <class Spell>
void append_with(std::string& out, std::string_view text, const Spell& spell_control) {
  while (true) {
    const size_t plain = std::ranges::find_if_not(text, is_plain_ascii) - text.begin();
    out += text.substr(0, plain);
    text.remove_prefix(plain);
    if (text.empty()) return;
    const Character next = first_character(text);
    is_control(next.code) ? out += spell_control(next.code) : out += text.substr(0, next.bytes);
    text.remove_prefix(next.bytes);
  }
}

std::string as_unicode_escape(uint32_t code) {
  return fmt::format("\\u{:04x}", code);
}

std::string as_in_python(uint32_t code) {
  if (code == '\n') return "\\n";
  return code < 0x100 ? fmt::format("\\x{:02x}", code) : as_unicode_escape(code);
}

}  // namespace

void append_escaped(std::string& out, std::string_view text) {
  append_with(out, text, as_in_python);
}

std::string escaped(std::string_view text) {
  std::string safe;
  append_escaped(safe, text);
  return safe;
}

std::string escaped_lines(std::string_view text) {
  std::string safe;
  append_with(safe, text, [](uint32_t code) { return code == '\n' ? "\n" : as_in_python(code); });
  return safe;
}

void blank_out_controls(std::span<char> text) {
  while (!text.empty()) {
    const Character next = first_character({text.data(), text.size()});
    if (is_control(next.code)) std::ranges::fill(text.first(next.bytes), '?');
    text = text.subspan(next.bytes);
  }
}

std::string without_apostrophes(std::string_view json) {
  std::string safe;
  for (const char letter : json) letter == '\'' ? safe += "\\u0027" : safe += letter;
  return safe;
}

std::string escaped_json(std::string json) {
  if (std::ranges::all_of(json, is_plain_ascii)) return json;
  std::string safe;
  append_with(safe, json, as_unicode_escape);
  return safe;
}

}  // namespace simple_trace
