// The subcommands that run rules: `check`, `nan` and `memory`.

#include <iostream>

#include "commands.h"
#include "job/check_job.h"
#include "report/json.h"

namespace simple_trace::cli {
namespace {

struct CheckCommand {
  const rules::Analysis& analysis;
  const char* takes;
  const char* all_help;  // null if it has no --all
  std::string (*text)(const Report&);
  Json (*json)(const Report&);
};

struct CheckArguments {
  std::vector<std::string> paths;
  CheckRequest request;
  bool json = false;
  bool strict = false;
};

Json nan_json(const Report& report) {
  Json json{{"origin", nullptr}};
  Json others = Json::array();
  Json hints = Json::array();
  for (const Finding& finding : report.findings) {
    const bool is_first = finding.certain && json["origin"].is_null();
    (is_first ? json : (finding.certain ? others : hints).emplace_back()) = finding.extra_json;
  }
  json["others"] = std::move(others);
  json["hints"] = std::move(hints);
  add_blind_spots(json, report);
  json.update(report.extra_json);
  return json;
}

Json memory_json(const Report& report) {
  Json json = report.extra_json;
  json["missing_ranks"] = report.missing_ranks;
  json["notes"] = report.notes;
  add_coverage(json, report.coverage);
  return json;
}

Status run_check(const CheckCommand& command, const CheckArguments& arguments) {
  auto job = recording::Job::at(arguments.paths);
  job.add_workers();
  CheckRequest request = arguments.request;
  request.wants_ids = arguments.json;
  const Report report = check_job(job, command.analysis, request);
  std::cout << (arguments.json ? json_text(command.json(report)) + '\n' : command.text(report));
  if (command.analysis.is_report) return Status::NothingFound;
  return status_of(std::ranges::any_of(report.findings, &Finding::certain),
                   !report.findings.empty(), report.coverage, arguments.strict);
}

Action declare(CLI::App& app, const CheckCommand& command) {
  auto arguments = std::make_shared<CheckArguments>();
  app.add_option("FILE", arguments->paths,
                 std::string(command.takes) + ", one for each rank, or a folder")
      ->required();
  if (command.all_help != nullptr)
    app.add_flag("--all", arguments->request.lists_all, command.all_help);
  app.add_option("--ignore", arguments->request.ignore,
                 "drop a rule's findings, or those made at a line; FILE:LINE is a glob")
      ->type_name("RULE|[RULE:]FILE:LINE")
      ->allow_extra_args(false)
      ->delimiter(',');
  if (!command.analysis.is_report) declare_strict(app, arguments->strict);
  app.add_flag("--json", arguments->json, "print JSON");
  return [command, arguments] { return run_check(command, *arguments); };
}

}  // namespace

Action declare_check(CLI::App& command) {
  const auto text = [](const Report& report) { return report_text(report, kNothingFound); };
  return declare(command, {rules::kCheck, "a recording", nullptr, text, check_json});
}

Action declare_nan(CLI::App& command) {
  const auto text = [](const Report& report) {
    return report_text(report, "No NaN or Inf did harm.") + report.appendix;
  };
  return declare(command, {rules::kNanSearch, "a recording with norms",
                           "also list the origins that were judged harmless", text, nan_json});
}

Action declare_memory(CLI::App& command) {
  const auto text = [](const Report& report) { return report_text(report, "No memory was seen."); };
  return declare(command, {rules::kMemoryReport, "a recording with memory", "list every line", text,
                           memory_json});
}

}  // namespace simple_trace::cli
