#include <fstream>
#include <memory>

#include "commands.h"
#include "diff.h"
#include "output_file.h"
#include "page/page.h"
#include "progress.h"
#include "trace/spelling.h"

namespace simple_trace::cli {
namespace {

struct ReportArguments {
  std::vector<std::string> paths;
  std::string output;
  double rtol = 0;
};

Status write_report(const ReportArguments& arguments) {
  refuse_to_overwrite_a_recording(arguments.output);
  page::Page page;
  for (const std::string& path : arguments.paths) {
    recording::Reader reader(path);
    Progress progress(reader);
    page.add_run(reader, [&] { progress.tick(); });
  }
  if (page.has_two_runs()) {
    page.add_comparison(compare_recordings(arguments.paths[0], arguments.paths[1], arguments.rtol));
  }
  const std::string html = page.html();
  if (!(std::ofstream(arguments.output, std::ios::binary) << html).flush())
    throw std::system_error(errno, std::generic_category(),
                            "cannot write " + quote(arguments.output));
  return Status::NothingFound;
}

}  // namespace

Action declare_report(CLI::App& command) {
  auto arguments = std::make_shared<ReportArguments>();
  command.add_option("FILE", arguments->paths, "a recording, two runs, or the ranks of a job")
      ->required();
  command.add_option("-o,--output", arguments->output, "the HTML file to write")->required();
  declare_rtol(command, arguments->rtol);
  return [arguments] { return write_report(*arguments); };
}

}  // namespace simple_trace::cli
