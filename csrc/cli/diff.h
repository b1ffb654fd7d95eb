#pragma once

#include <CLI/CLI.hpp>

#include "diff/compare.h"
#include "diff/report.h"
#include "recording/read/job.h"

// What `report` shares with `diff`.
namespace simple_trace::cli {

void declare_rtol(CLI::App& command, std::optional<double>& rtol);
// Compares each rank of one run with the same rank of the other, and reports the one that differs
// first. Two single recordings are compared whatever their ranks.
diff::DiffReport compare_jobs(const recording::Job& a, const recording::Job& b,
                              const diff::CompareOptions& options);
// Looks for a collective on which a job's ranks disagree. Throws unless it has two ranks or more.
diff::DiffReport compare_ranks(const recording::Job& job);

}  // namespace simple_trace::cli
