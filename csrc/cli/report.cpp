#include <fstream>
#include <memory>

#include "base/text.h"
#include "commands.h"
#include "diff.h"
#include "output_file.h"
#include "page/page.h"

namespace simple_trace::cli {
namespace {

struct ReportArguments {
  std::vector<std::string> paths;
  std::string output;
  std::optional<double> rtol;
};

bool share_a_rank(const recording::Job& a, const recording::Job& b) {
  return std::ranges::any_of(a.mains(), [&](const recording::Job::Member& member) {
    return std::ranges::count(b.mains(), member.rank, &recording::Job::Member::rank) > 0;
  });
}

Status write_report(const ReportArguments& arguments) {
  refuse_to_overwrite_a_recording(arguments.output);
  const std::vector<std::string>& paths = arguments.paths;
  // Two paths that share a rank are two runs. Otherwise they are two parts of one job.
  std::vector<recording::Job> jobs{recording::Job::at(paths)};
  std::vector<recording::Job> sides;
  if (paths.size() == 2) sides = {recording::Job::at(paths[0]), recording::Job::at(paths[1])};
  const bool are_two_runs = !sides.empty() && share_a_rank(sides[0], sides[1]);
  if (are_two_runs) jobs = sides;

  page::Page page;
  for (const recording::Job& job : jobs) page.add_job(job);
  if (are_two_runs || (!sides.empty() && !jobs[0].from_folder)) {
    page.add_comparison(
        compare_jobs(sides[0], sides[1], {.rtol = arguments.rtol, .by_module = true}));
  } else if (jobs[0].from_folder && jobs[0].mains().size() > 1) {
    page.add_comparison(compare_ranks(jobs[0]));
  }
  const std::string html = page.html();
  std::ofstream file(with_home(arguments.output), std::ios::binary);
  check_written(file << html, arguments.output);
  file.close();
  check_written(file, arguments.output);
  return Status::NothingFound;
}

}  // namespace

Action declare_report(CLI::App& command) {
  auto arguments = std::make_shared<ReportArguments>();
  command
      .add_option("FILE", arguments->paths,
                  "a recording or a folder, two runs, or the ranks of a job")
      ->required();
  command.add_option("-o,--output", arguments->output, "the HTML file to write")->required();
  declare_rtol(command, arguments->rtol);
  return [arguments] { return write_report(*arguments); };
}

}  // namespace simple_trace::cli
