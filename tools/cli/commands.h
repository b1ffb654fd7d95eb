#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "analysis/analysis.h"

namespace simple_trace::cli {

enum class Status : uint8_t { NothingFound = 0, Finding = 1, Trouble = 2 };

// Each declares its arguments on `command`, and returns what to run once they are parsed.
using Action = std::function<Status()>;
Action declare_show(CLI::App& command);
Action declare_summary(CLI::App& command);
Action declare_ops(CLI::App& command);
Action declare_export(CLI::App& command);
Action declare_diff(CLI::App& command);
Action declare_report(CLI::App& command);
Action declare_analysis(CLI::App& command, const analysis::Kind& kind);

}  // namespace simple_trace::cli
