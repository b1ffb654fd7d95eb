#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

// The option values that have a syntax of their own. The parsers throw std::invalid_argument with
// what should have been given.
namespace simple_trace {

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
