#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "event/where.h"

namespace simple_trace::analysis {

// The source lines that `ignore=` names.
class IgnoredLines {
 public:
  IgnoredLines() = default;
  // Both throw std::invalid_argument with the remedy.
  explicit IgnoredLines(const std::vector<std::string>& typed);
  static std::string pattern_for(std::string_view typed);

  // Whether they name the call's line, its caller's or its forward op's.
  [[nodiscard]] bool covers(const Where& where) const;
  // The value that would cover it, spelt for SIMPLE_TRACE, or empty if it has no line.
  static std::string value_for(const Where& where);

 private:
  std::vector<std::string> globs_;
};

}  // namespace simple_trace::analysis
