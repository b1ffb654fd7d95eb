// The subcommand that each analysis in the table of consumers gets, such as `nan`.

#include <spdlog/fmt/fmt.h>

#include <iostream>

#include "analysis/analysis.h"
#include "base/text.h"
#include "commands.h"
#include "progress.h"

namespace simple_trace::cli {
namespace {

struct AnalysisArguments {
  std::vector<std::string> paths;
  bool all = false;
  bool json = false;
};

void check_details(const analysis::Kind& kind, const recording::Reader& reader) {
  if (const std::string_view option = missing_option(kind, reader.details()); !option.empty()) {
    throw std::runtime_error(
        fmt::format("{} holds no {}: record with SIMPLE_TRACE={},output=run.trace",
                    quote(reader.path().native()),
                    option == "norms"   ? "values"
                    : option == "where" ? "locations"
                                        : option,
                    option));
  }
  if (!reader.details().where && !kind.without_where.empty())
    report(fmt::format("warning: without 'where', {}", kind.without_where));
}

Status analyse(const analysis::Kind& kind, const AnalysisArguments& arguments) {
  const auto job = recording::Job::at(arguments.paths);
  const std::unique_ptr<analysis::Analysis> analysis = kind.make();
  Report report{.missing_ranks = job.missing_ranks,
                .lacks_ranks = job.is_meant_whole() && !job.missing_ranks.empty(),
                .notes = job.all_notes()};
  for (const recording::Job::Member& member : job.members) {
    recording::Reader reader(member.path);
    if (!reader.start_ns() && member.is_helper) continue;
    check_details(kind, reader);
    Progress progress(reader);
    progress.warns_of_gaps = false;
    while (const recording::ReadEvent* event = reader.next()) {
      analysis->add(*event);
      progress.tick();
    }
    analysis->end_recording(reader);
    std::ranges::copy(reader.gaps(), std::back_inserter(report.gaps));
    report.trimmed |= reader.trimmed();
  }
  analysis->finish();
  report.findings = analysis->take_findings();
  std::cout << (arguments.json ? json_text(analysis->json(report, arguments.all)) + '\n'
                               : analysis->text(report, arguments.all));
  return std::ranges::any_of(report.findings, &Finding::certain) ? Status::Finding
                                                                 : Status::NothingFound;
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
  command.add_flag("--json", arguments->json, "print JSON");
  return [&kind, arguments] { return analyse(kind, *arguments); };
}

}  // namespace simple_trace::cli
