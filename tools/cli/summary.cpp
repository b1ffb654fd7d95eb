#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <memory>

#include "analysis/errors/failed_ops.h"
#include "analysis/summary/summary.h"
#include "commands.h"
#include "format/report.h"
#include "format/value_text.h"
#include "progress.h"

namespace simple_trace::cli {
namespace {

using analysis::RunSummary;

struct SummaryArguments {
  std::string path;
  std::string by = "op";
  size_t top = 30;
};

void print_table(const RunSummary& summary, const SummaryArguments& arguments, bool timed) {
  const auto time = [timed](uint64_t nanoseconds) {
    std::string text = timed ? "" : "-";
    if (timed) append_duration(text, static_cast<int64_t>(nanoseconds));
    return text;
  };
  constexpr std::string_view kColumns = "{:>10} {:>10} {:>10}  {}\n";
  std::cout << fmt::format(kColumns, "calls", "total", "self", arguments.by);
  const std::vector<RunSummary::Row> rows = summary.rows();
  const size_t shown = arguments.top == 0 ? rows.size() : std::min(arguments.top, rows.size());
  for (const RunSummary::Row& row : std::span(rows).first(shown)) {
    std::cout << fmt::format(kColumns, row.calls, time(row.total_ns), time(row.self_ns),
                             row.name.empty() ? "(none)" : escaped(row.name.text()));
  }
  if (shown < rows.size())
    std::cout << fmt::format("and {} more; --top 0 shows all\n", rows.size() - shown);
}

void print_by_line(std::string_view heading, const RunSummary::ByLine& lines) {
  if (lines.empty()) return;
  std::vector<std::pair<RunSummary::ByLine::key_type, uint64_t>> sorted(lines.begin(), lines.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& line) { return line.second; });
  std::cout << '\n' << heading << '\n';
  for (const auto& [key, times] : sorted) {
    std::cout << fmt::format("{:>10}  {}  {}\n", times, escaped(key.second), escaped(key.first));
  }
}

void print_errors(analysis::FailedOps& errors) {
  const std::vector<Finding> findings = errors.take_findings();
  const auto unfinished = std::ranges::find(findings, "unfinished", &Finding::rule);
  const std::span raised(findings.begin(), unfinished);
  for (const Finding& finding : raised) std::cout << finding_text(finding) << '\n';
  if (errors.times_raised() > raised.size())
    std::cout << errors.times_raised() << " ops raised in all.\n\n";
  for (const Finding& finding : std::span(unfinished, findings.end()))
    std::cout << finding_text(finding) << '\n';
}

Status summarise(const SummaryArguments& arguments) {
  RunSummary summary(arguments.by == "op"       ? RunSummary::By::Op
                     : arguments.by == "module" ? RunSummary::By::Module
                                                : RunSummary::By::Kernel);
  analysis::FailedOps errors;
  const auto job = recording::Job::at(arguments.path);
  recording::Reader reader(job.paths(), {.wants_values = RunSummary::wants_values});
  {
    Progress progress(reader);
    progress.warns_of_gaps = false;
    while (const recording::ReadEvent* event = reader.next()) {
      summary.add(*event);
      errors.add(*event);
      progress.tick();
    }
  }
  errors.end_recording(reader);
  print_errors(errors);
  for (const GapCount& gap : reader.gaps()) std::cout << "Note: " << gap_text(gap) << ".\n\n";
  const auto notes = job.notes_to_print();
  for (const std::string& note : notes) std::cout << "Note: " << note << ".\n";
  if (!notes.empty()) std::cout << '\n';

  std::cout << summary.calls << " ops";
  if (const auto steps = summary.steps) {
    std::cout << (steps->first == steps->second
                      ? fmt::format(" in step {}", steps->first)
                      : fmt::format(" in steps {}-{}", steps->first, steps->second));
  }
  if (job.members.size() > 1) std::cout << ", from " << job.members.size() << " recordings";
  std::cout << (reader.trimmed() ? "; keep dropped the earlier ones\n" : "\n");
  print_table(summary, arguments, reader.details().timing);
  print_by_line("Syncs (.item() and the like, which wait for an accelerator)", summary.syncs());
  print_by_line("Copies between devices", summary.copies());
  print_by_line("Fallbacks to the CPU", summary.fallbacks());
  return Status::NothingFound;
}

}  // namespace

Action declare_summary(CLI::App& command) {
  auto arguments = std::make_shared<SummaryArguments>();
  command.add_option("FILE", arguments->path, "a recording, or a folder")->required();
  command.add_option("--by", arguments->by, "what a row is (default: op)")
      ->transform(CLI::IsMember({"op", "module", "kernel"}, CLI::ignore_case));
  command.add_option("--top", arguments->top, "how many rows, or 0 for all (default: 30)");
  return [arguments] { return summarise(*arguments); };
}

}  // namespace simple_trace::cli
