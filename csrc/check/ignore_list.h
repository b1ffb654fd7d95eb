#pragma once

#include <atomic>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "event/where.h"

namespace simple_trace::rules {

struct RuleInfo;

// The rules and source lines that `ignore=` names. Several threads may use it at once.
class IgnoreList {
 public:
  // Throws std::invalid_argument with the remedy.
  IgnoreList(const std::vector<std::string>& typed, std::span<const RuleInfo* const> rules);

  // Whether a value names the rule, or else the call's line, its caller's or its forward op's.
  [[nodiscard]] bool covers(std::string_view rule, const Where& where) const;
  [[nodiscard]] bool has_matched(std::string_view typed) const;
  static std::string complaint_about(std::string_view unmatched);
  // The value that would cover it, spelt for SIMPLE_TRACE, or empty if it has no line.
  static std::string value_for(const Where& where);

 private:
  struct Entry {
    std::string typed;
    std::string_view rule;           // empty for any
    std::vector<std::string> globs;  // none for any line
    mutable std::atomic<bool> has_matched{false};
  };

  std::deque<Entry> entries_;
};

}  // namespace simple_trace::rules
