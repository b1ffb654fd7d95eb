#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <memory>

#include "commands.h"
#include "model/run.h"
#include "progress.h"
#include "report/report.h"
#include "report/value_text.h"
#include "session/option_syntax.h"
#include "session/options.h"
#include "summary/failed_ops.h"
#include "summary/summary.h"

namespace simple_trace::cli {
namespace {

using By = RunSummary::By;

constexpr size_t kMostIdleLines = 5;
constexpr std::array<std::pair<std::string_view, By>, 6> kGroupings{{{"op", By::Op},
                                                                     {"module", By::Module},
                                                                     {"kernel", By::Kernel},
                                                                     {"line", By::Line},
                                                                     {"phase", By::Phase},
                                                                     {"step", By::Step}}};

struct SummaryArguments {
  std::string path;
  std::string by = "op";
  std::string steps;
  size_t top = 30;

  [[nodiscard]] By grouping() const {
    return std::ranges::find(kGroupings, by, &decltype(kGroupings)::value_type::first)->second;
  }
};

void print_table(const RunSummary& summary, const SummaryArguments& arguments, bool timed) {
  const auto time = [timed](uint64_t nanoseconds) {
    return timed ? duration_text(static_cast<int64_t>(nanoseconds)) : "-";
  };
  // These rows hold whole top-level calls, so their own time would repeat their total.
  const bool shows_idle = arguments.grouping() >= By::Line;
  constexpr std::string_view kColumns = "{:>10} {:>10} {:>10}  {}\n";
  std::cout << fmt::format(kColumns, "calls", "total", shows_idle ? "before" : "self",
                           arguments.by);
  std::vector<RunSummary::Row> rows = summary.rows();
  if (shows_idle)
    std::ranges::stable_sort(rows, std::greater(),
                             [](const auto& row) { return row.total_ns + row.idle_ns; });
  const std::span shown = std::span(rows).first(
      arguments.top == 0 ? rows.size() : std::min(arguments.top, rows.size()));
  if (arguments.grouping() == By::Step) std::ranges::sort(shown, {}, &RunSummary::Row::step);
  for (const RunSummary::Row& row : shown) {
    std::cout << fmt::format(kColumns, row.calls, time(row.total_ns),
                             time(shows_idle ? row.idle_ns : row.self_ns),
                             row.name.empty() ? "(none)" : escaped(row.name.text()));
  }
  if (shown.size() < rows.size())
    std::cout << fmt::format("and {} more; --top 0 shows all\n", rows.size() - shown.size());
}

void print_idle_time(const IdleTime::Totals& totals, bool has_stats) {
  if (totals.wall_ns == 0) return;
  const auto idle_ns = totals.idle_ns / static_cast<int64_t>(totals.threads);
  std::cout << fmt::format(
      "\nWall time is {}, of which {} ({:.0f}%) is between ops{}{}\n",
      duration_text(totals.wall_ns), duration_text(idle_ns),
      100 * static_cast<double>(idle_ns) / static_cast<double>(totals.wall_ns),
      totals.threads > 1 ? fmt::format(", on average over {} threads", totals.threads) : "",
      has_stats ? "; that includes computing the statistics" : "");
  if (totals.lines.empty()) return;
  constexpr std::string_view kColumns = "{:>10} {:>10} {:>10}  {}{}\n";
  std::cout << fmt::format(kColumns, "total", "longest", "gaps", "the line that follows them", "");
  for (const auto& line :
       std::span(totals.lines).first(std::min(totals.lines.size(), kMostIdleLines))) {
    std::cout << fmt::format(kColumns, duration_text(line.total_ns), duration_text(line.longest_ns),
                             line.times,
                             line.site->file.empty() ? "(none)" : escaped(lines_text(*line.site)),
                             line.is_backward ? " (backward)" : "");
  }
}

StepRange steps_asked_for(const SummaryArguments& arguments, const Details& recorded) {
  if ((arguments.grouping() >= By::Line || !arguments.steps.empty()) && !recorded.where)
    throw std::runtime_error("the recording has no lines, phases or steps: record without where=0");
  return parse_steps(parse_options(arguments.steps.empty()
                                       ? OptionItems()
                                       : OptionItems{{"steps", arguments.steps}})
                         .steps);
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

void print_errors(const model::FailureLog& log, bool synced) {
  const std::vector<Finding> findings = failed_ops(log, synced);
  const size_t raised = findings.size() - log.unfinished.size();
  for (size_t i = 0; i < findings.size(); ++i) {
    std::cout << finding_text(findings[i]) << '\n';
    if (i + 1 == raised && log.times_raised > raised)
      std::cout << log.times_raised << " ops raised in all.\n\n";
  }
}

Status summarise(const SummaryArguments& arguments) {
  const auto job = recording::Job::at(arguments.path);
  recording::Reader reader(job.paths(), {.wants_values = RunSummary::wants_values});
  const StepRange range = steps_asked_for(arguments, reader.details());
  model::Run run({}, reader);
  RunSummary summary(arguments.grouping(), range.first, range.last);
  {
    Progress progress(reader);
    progress.warns_of_gaps = false;
    while (const recording::ReadEvent* event = reader.next()) {
      summary.add(*event);
      if (range.contains(event->call->where.step)) run.add(*event);
      progress.tick();
    }
  }
  print_errors(run.process.failures, reader.details().sync);
  for (const GapCount& gap : reader.gaps()) std::cout << "Note: " << gap_text(gap) << ".\n\n";
  const auto notes = job.notes_to_print();
  for (const std::string& note : notes) std::cout << "Note: " << note << ".\n";
  if (!notes.empty()) std::cout << '\n';

  if (summary.calls == 0 && !arguments.steps.empty())
    report("--steps matched nothing among the recorded ops");
  std::cout << summary.calls << " ops";
  if (const auto steps = summary.steps) {
    std::cout << (steps->first == steps->second
                      ? fmt::format(" in step {}", steps->first)
                      : fmt::format(" in steps {}-{}", steps->first, steps->second));
  }
  if (job.members.size() > 1) std::cout << ", from " << job.members.size() << " recordings";
  std::cout << (reader.trimmed() ? "; the earlier ones were dropped\n" : "\n");
  print_table(summary, arguments, reader.details().timing);
  if (reader.details().timing) print_idle_time(summary.idle_time(), reader.details().stats.any());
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
      ->transform(
          CLI::IsMember({"op", "module", "kernel", "line", "phase", "step"}, CLI::ignore_case));
  command.add_option("--steps", arguments->steps, "only these steps, which count from 0")
      ->type_name("A-B");
  command.add_option("--top", arguments->top, "how many rows, or 0 for all (default: 30)");
  return [arguments] { return summarise(*arguments); };
}

}  // namespace simple_trace::cli
