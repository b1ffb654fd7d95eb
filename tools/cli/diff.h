#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "analysis/diff/diff_report.h"

// What `report` shares with `diff`.
namespace simple_trace::cli {

void declare_rtol(CLI::App& command, double& rtol);
analysis::diff::DiffReport compare_recordings(const std::string& a, const std::string& b,
                                              double rtol);

}  // namespace simple_trace::cli
