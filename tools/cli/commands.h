#pragma once

#include <CLI/CLI.hpp>
#include <functional>

namespace simple_trace::cli {

enum class Status : uint8_t { NothingFound = 0, Finding = 1, Trouble = 2 };

// Each declares its arguments on `command`, and returns what to run once they are parsed.
using Action = std::function<Status()>;
Action declare_show(CLI::App& command);
Action declare_summary(CLI::App& command);
Action declare_export(CLI::App& command);
Action declare_nan(CLI::App& command);
Action declare_diff(CLI::App& command);
Action declare_report(CLI::App& command);

}  // namespace simple_trace::cli
