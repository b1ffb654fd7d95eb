#include "trace/quantities.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <csignal>
#include <stdexcept>

#include "trace/spelling.h"

namespace simple_trace {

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
