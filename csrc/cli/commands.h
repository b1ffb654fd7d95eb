#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "base/coverage.h"

namespace simple_trace::cli {

enum class Status : uint8_t { NothingFound = 0, Finding = 1, Trouble = 2, Incomplete = 3 };

// What a verdict comes to. With `strict`, a hint counts as a finding and a skip as a loss.
inline Status status_of(bool has_certain, bool has_hint, const Coverage& coverage, bool strict) {
  if (has_certain || (strict && has_hint)) return Status::Finding;
  const bool is_complete = coverage.losses().empty() && (!strict || coverage.skips().empty());
  return is_complete ? Status::NothingFound : Status::Incomplete;
}

inline void declare_strict(CLI::App& command, bool& strict) {
  command.add_flag("--strict", strict, "exit with 1 for a hint, and 3 if anything was not checked");
}

// Each declares its arguments on `command`, and returns what to run once they are parsed.
using Action = std::function<Status()>;
Action declare_show(CLI::App& command);
Action declare_summary(CLI::App& command);
Action declare_ops(CLI::App& command);
Action declare_export(CLI::App& command);
Action declare_diff(CLI::App& command);
Action declare_report(CLI::App& command);
Action declare_check(CLI::App& command);
Action declare_nan(CLI::App& command);
Action declare_memory(CLI::App& command);
Action declare_explain(CLI::App& command);

}  // namespace simple_trace::cli
