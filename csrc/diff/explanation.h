#pragma once

#include <span>
#include <string>

#include "diff/comparison.h"
#include "recording/read/whole_calls.h"

namespace simple_trace::diff {

using Sides = std::span<const recording::Excerpt>;  // the calls of runs a and b

struct NameAndText {
  std::string_view name;  // for JSON
  std::string_view text;
};

// As the JSON has it.
std::string_view kind_name(Difference::Kind kind);
// Why the two calls differ, in one line with no full stop.
std::string explanation(const Difference& difference, Sides sides);

}  // namespace simple_trace::diff
