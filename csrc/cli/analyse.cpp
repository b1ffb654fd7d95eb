// The subcommand that each analysis in the table of consumers gets, such as `nan`.

#include <spdlog/fmt/fmt.h>

#include <iostream>

#include "analysis/analysis.h"
#include "commands.h"
#include "findings.h"

namespace simple_trace::cli {
namespace {

struct AnalysisArguments {
  std::vector<std::string> paths;
  std::vector<std::string> ignore;
  bool all = false;
  bool json = false;
  bool strict = false;
};

Status analyse(const analysis::Kind& kind, const AnalysisArguments& arguments) {
  auto job = recording::Job::at(arguments.paths);
  job.add_workers();
  const std::unique_ptr<analysis::Analysis> analysis = kind.make();
  const Report report = find_in(job, kind, *analysis, arguments.ignore, /*warns=*/true);
  std::cout << (arguments.json ? json_text(analysis->json(report, arguments.all)) + '\n'
                               : analysis->text(report, arguments.all));
  if (kind.is_account) return Status::NothingFound;
  return status_of(std::ranges::any_of(report.findings, &Finding::certain),
                   !report.findings.empty(), report.coverage, arguments.strict);
}

}  // namespace

Action declare_analysis(CLI::App& command, const analysis::Kind& kind) {
  auto arguments = std::make_shared<AnalysisArguments>();
  const std::string_view option =
      missing_option(kind, {.shapes = true, .timing = true, .where = true});
  command
      .add_option("FILE", arguments->paths,
                  fmt::format("a recording{}{}, one for each rank, or a folder",
                              option.empty() ? "" : " with ", option))
      ->required();
  if (!kind.all_help.empty()) command.add_flag("--all", arguments->all, std::string(kind.all_help));
  command.add_option("--ignore", arguments->ignore, "drop the findings made at this line; a glob")
      ->type_name("FILE:LINE")
      ->allow_extra_args(false)
      ->delimiter(',');
  if (!kind.is_account) declare_strict(command, arguments->strict);
  command.add_flag("--json", arguments->json, "print JSON");
  return [&kind, arguments] { return analyse(kind, *arguments); };
}

}  // namespace simple_trace::cli
